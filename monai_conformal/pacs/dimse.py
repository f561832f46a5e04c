"""C-ECHO and C-STORE to a peer, and the application entity that the listener also uses."""

import logging
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from weakref import WeakSet

from pydicom import Dataset, uid
from pynetdicom import AE, _config, build_context, build_role, evt
from pynetdicom.association import Association
from pynetdicom.pdu import A_ASSOCIATE_RJ
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from monai_conformal.pacs.destinations import Destination

# Its messages quote what peers sent, and its standard handlers format every PDU.
logging.getLogger("pynetdicom").propagate = False
_config.LOG_HANDLER_LEVEL = "none"
# By default it aborts on a UID of over 64 characters, which some devices write. The listener sets its own limit.
_config.VALIDATORS["UI"] = lambda value: (bool(value), "must not be empty")


MOST_CONTEXTS = 128
_DUPLICATE = 0x0111


def cut_off(connection: socket.socket) -> None:
    """Wakes a thread that waits on it. SSLSocket's own method would drop the encryption under that thread first."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Endpoint(AE):
    def __init__(self, ae_title: str) -> None:
        super().__init__(ae_title)
        self.maximum_pdu_size = 2**20
        self.connection_timeout = 10
        self.handlers: list[evt.EventHandlerType] = [(evt.EVT_CONN_OPEN, self._opened)]
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._sockets_lock = threading.Lock()

    def hang_up(self) -> None:
        """End every connection at once. An abort would wait for a peer that has stalled."""
        with self._sockets_lock:
            connections = list(self._sockets)
        for connection in connections:
            cut_off(connection)

    def _opened(self, event: evt.Event) -> None:
        if (transport := event.assoc.dul.socket) and (connection := transport.socket):
            # A message is two writes. Left to Nagle's algorithm, the second waits 40 ms for an acknowledgement.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._sockets_lock:
                self._sockets.add(connection)


class NotTakenError(Exception):
    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after  # the seconds that the peer asked us to wait


class UnavailableError(NotTakenError):
    """The peer takes nothing for now."""


class PeerRefusedError(NotTakenError):
    """The peer did not take this object, and may take others."""


class DroppedError(PeerRefusedError):
    """The connection ended over this object."""


@contextmanager
def connected(caller: Endpoint, peer: Destination, datasets: Iterable[Dataset]) -> Iterator[Callable[[Dataset], None]]:
    """One association for objects like `datasets`. Yields the function that stores one."""
    # Implicit VR is the one syntax that every peer must take.
    offers = {
        (dataset.SOPClassUID, syntax)
        for dataset in datasets
        for syntax in (dataset.file_meta.TransferSyntaxUID, uid.ImplicitVRLittleEndian)
    }
    with associated(caller, peer, sorted(offers)[:MOST_CONTEXTS]) as association:
        yield partial(_store, association)


def echo(caller: Endpoint, peer: Destination, sop_classes: Sequence[uid.UID]) -> None:
    """C-ECHO, and whether the peer would take objects of these classes. Nothing is stored."""
    syntaxes = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
    with associated(caller, peer, list(product([Verification, *sop_classes], syntaxes))) as association:
        accepted = {context.abstract_syntax for context in association.accepted_contexts}
        if refused := [one.name for one in (Verification, *sop_classes) if one not in accepted]:
            raise PeerRefusedError(f"it does not take {' or '.join(refused)}")
        if (status := association.send_c_echo().get("Status")) is None:
            raise DroppedError("the connection was lost")
        check_status(status, failed=status != 0)


@contextmanager
def associated(
    caller: Endpoint, peer: Destination, offers: Iterable[tuple[str, str]], received: Iterable[str] = ()
) -> Iterator[Association]:
    """Objects of the `received` classes come to us over it, as C-GET has them."""
    roles = [build_role(one, scp_role=True) for one in received]
    contexts = [build_context(*offer) for offer in offers]
    host, port, title = peer.host or "", peer.port or 0, peer.ae_title or ""
    failures: list[str] = []
    tls = (_noting_failures(peer.tls_context(), failures), host) if peer.tls else None
    rejections: list[A_ASSOCIATE_RJ] = []

    def note_rejection(event: evt.Event) -> None:
        """pynetdicom takes one that comes before it has begun to wait for a failure to connect."""
        if isinstance(event.pdu, A_ASSOCIATE_RJ):
            rejections.append(event.pdu)

    handlers: list[evt.EventHandlerType] = [*caller.handlers, (evt.EVT_PDU_RECV, note_rejection)]
    try:
        association = caller.associate(
            host, port, contexts, title, ext_neg=[*roles], tls_args=tls, evt_handlers=handlers
        )
    except OSError as error:
        raise UnavailableError(f"its host can't be reached ({error.strerror})") from None
    if rejections:
        raise UnavailableError(f"it turned {caller.ae_title} away ({rejections[0].to_primitive().reason_str})")
    if not association.is_established and not association.rejected_contexts:
        raise UnavailableError(f"TLS failed ({failures[0]})" if failures else "it does not answer")
    # Between two requests, pynetdicom's own thread may wake late and take the next answer, for which we would wait.
    take = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: take(block) if block else (None, None)  # type: ignore[method-assign]
    try:
        yield association
    finally:
        association.release()


def _noting_failures(context: ssl.SSLContext, failures: list[str]) -> ssl.SSLContext:
    """pynetdicom only logs why TLS failed. Under TLS 1.3, a rejected certificate shows at the first read."""

    @contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except ssl.SSLError as error:
            failures.append(getattr(error, "verify_message", "") or str(error.reason).lower().replace("_", " "))
            raise

    class Socket(ssl.SSLSocket):
        do_handshake = noted()(ssl.SSLSocket.do_handshake)
        recv = noted()(ssl.SSLSocket.recv)

    context.sslsocket_class = Socket
    return context


def _store(association: Association, dataset: Dataset) -> None:
    if all(context.abstract_syntax != dataset.SOPClassUID for context in association.accepted_contexts):
        raise PeerRefusedError(f"it does not take {dataset.SOPClassUID.name}")
    try:
        status = association.send_c_store(dataset).get("Status")
    except ValueError:
        raise PeerRefusedError(f"it can't be sent as {dataset.file_meta.TransferSyntaxUID.name}") from None
    except RuntimeError:  # the association had ended already
        status = None
    if status is None:
        raise DroppedError("the connection was lost")
    check_status(status, failed=code_to_category(status) not in (STATUS_SUCCESS, STATUS_WARNING))


def check_status(status: int, failed: bool, retry_after: float = 0) -> None:
    """A duplicate counts as stored: an earlier attempt arrived, with the same content."""
    if status >> 8 == 0xA7:
        raise UnavailableError(f"it is out of resources (status {status:04X})", retry_after)
    if failed and status != _DUPLICATE:
        raise PeerRefusedError(f"it answered with status {status:04X}", retry_after)
