"""The listener's subclasses of pynetdicom: its server, socket and message handling.

They add time and size limits, and hand each object to a `Transfer`. By itself, pynetdicom would wait for a caller
for ever and read a PDU of any length.
"""

import io
import logging
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, cast

from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_messages import C_ECHO_RQ, C_STORE_RQ, DIMSEMessage
from pynetdicom.dimse_primitives import C_STORE, DimsePrimitiveType
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import AssociationSocket, RequestHandler, ThreadedAssociationServer

from monai_conformal.node.config import Limits
from monai_conformal.node.receive.encoding import store_response
from monai_conformal.node.receive.transfer import Transfer
from monai_conformal.pacs.dimse import cut_off

log = logging.getLogger(__name__)

_LONGEST_PDU = 2**21  # twice what we announce, since senders differ on what the length includes
_LEAST_PROGRESS = 2**14
_PDU_HEADER = 6
_ASSOCIATE_REQUEST = 1
_LONGEST_COMMAND = 2**16
_MOST_UNANSWERED = 4  # DICOM allows one, unless more were negotiated
MOST_WAITING = 256
_PAUSE_BETWEEN_OBJECTS = 1
_SECONDS_TO_CLEAN_UP = 5
_ESTABLISHED = "Sta6"
_POLL_SECONDS, _REST_SECONDS = 0.001, 0.05
_MORE_COMMAND, _LAST_COMMAND = b"\x01", b"\x03"


class Connection:
    """Within `patience` seconds of beginning a message, a caller must end it or send 16 KiB more in whole PDUs."""

    def __init__(self, accepted: socket.socket, host: str, patience: float) -> None:
        self.socket = accepted
        self.host = host
        self.patience = patience
        self.last_active = time.monotonic()
        self._deadline: float | None = None
        self._progress = 0
        self._dropped = False

    def opening_request(self) -> bytes | None:
        """The first PDU, after the TLS handshake. None for a probe, and for what is not DICOM."""
        try:
            if isinstance(self.socket, ssl.SSLSocket):
                self.socket.settimeout(self.patience)  # for the handshake as a whole
                self.socket.do_handshake()
        except OSError as error:
            if not isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ConnectionError):
                self.drop(f"the TLS handshake failed ({getattr(error, 'reason', 'timed out')})")
            return None
        if not (header := self.read(_PDU_HEADER)):
            return None
        if header[0] != _ASSOCIATE_REQUEST:
            self.drop("it did not begin with an association request. Check that both ends agree on TLS")
            return None
        body = self.read(int.from_bytes(header[2:], "big"))
        self.renew()
        return bytes(header + body) if body else None

    def read(self, count: int) -> bytearray:
        """Exactly so many bytes, or none if the connection has ended."""
        if count > _LONGEST_PDU:
            self.drop(f"it declared a PDU of {count:,} bytes")
        self._deadline = self._deadline or time.monotonic() + self.patience
        data, filled = bytearray(0 if self._dropped else count), 0
        try:
            while filled < count:
                if (left := self._deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                self.socket.settimeout(left)
                if self._dropped or not (part := self.socket.recv_into(memoryview(data)[filled:])):
                    return bytearray()
                filled += part
                self.last_active = time.monotonic()
        except OSError as error:
            if isinstance(error, TimeoutError):
                self.drop(f"it stalled for {self.patience:g} s (limits.idle_seconds)")
            return bytearray()
        self._progress += count
        if self._progress >= _LEAST_PROGRESS:
            self.renew()
        return data

    def is_idle(self) -> bool:
        return time.monotonic() > self.last_active + self.patience

    def renew(self) -> None:
        self._deadline, self._progress, self.last_active = None, 0, time.monotonic()

    def drop(self, why: str) -> None:
        if not self._dropped:
            log.warning("Dropped the connection from %s: %s", self.host, why)
        self._dropped = True
        cut_off(self.socket)


class Transport(AssociationSocket):
    """Gives pynetdicom the opening request that was read ahead, and then the rest of the connection."""

    def __init__(self, association: Association, connection: Connection, request: bytes) -> None:
        super().__init__(association, connection.socket)
        self._connection = connection
        self._ahead = io.BytesIO(request)
        self._unread = len(request)

    @property
    def ready(self) -> bool:
        if self._unread > 0 or super().ready:
            return True
        cast(Messages, self.assoc.dimse).rest()
        return super().ready

    def recv(self, nr_bytes: int) -> bytearray:
        if not self._unread:
            return self._connection.read(nr_bytes)
        self._unread -= nr_bytes
        return bytearray(self._ahead.read(nr_bytes))

    def send(self, bytestream: bytes) -> None:
        if self.socket and self.socket.fileno() >= 0:
            self.socket.settimeout(self._connection.patience)
        super().send(bytestream)
        self._connection.renew()


class Messages(DIMSEServiceProvider):
    """The messages of one association.

    pynetdicom's two threads would each look for work a thousand times a second, and a dozen senders would leave the
    interpreter no time for scoring. While the association is established, they sleep until there is work.
    """

    def __init__(self, association: Association, connection: Connection, folder: Path, limits: Limits) -> None:
        super().__init__(association)
        self.connection = connection
        self.transfers: dict[DIMSEMessage, Transfer] = {}
        self._folder, self._limits = folder, limits
        self._broken = False
        self.stirred = threading.Event()  # for the thread that answers
        self._answered = threading.Event()
        self._answered.set()

    def receive_primitive(self, primitive: P_DATA) -> None:
        for fragment in primitive.presentation_data_value_list:
            if not self._broken and (fault := self._receive(*fragment)):
                self._broken = True
                self.connection.drop(fault)
        if not self.msg_queue.empty():
            self.stirred.set()

    def get_msg(self, block: bool = False) -> Any:
        if self.msg_queue.empty():
            self.stirred.wait(_REST_SECONDS)
            self.stirred.clear()
        return super().get_msg(block)

    def send_msg(self, primitive: DimsePrimitiveType, context_id: int) -> None:
        if isinstance(primitive, C_STORE):
            command = store_response(primitive)
            step = self.maximum_pdu_size - _PDU_HEADER if self.maximum_pdu_size else len(command)
            if step < 1:
                raise ValueError("the caller's longest PDU holds no data")
            for start in range(0, len(command), step):
                kind, fragment = _MORE_COMMAND if start + step < len(command) else _LAST_COMMAND, P_DATA()
                fragment.presentation_data_value_list.append((context_id, kind + command[start : start + step]))
                self.dul.send_pdu(fragment)
        else:
            super().send_msg(primitive, context_id)
        self._answered.set()

    def rest(self) -> None:
        """For the thread that reads and writes: waits for our answer if one is due, and else for the caller."""
        is_established = self.dul.state_machine.current_state == _ESTABLISHED
        self.dul._run_loop_delay = 0 if is_established else _POLL_SECONDS
        if not is_established:
            self.stirred.set()
        elif not self.dul.event_queue.empty():
            return
        elif self.message is None and not self._answered.is_set():
            self._answered.wait(_REST_SECONDS)
        elif self.dul.to_provider_queue.empty():
            with suppress(OSError, ValueError):  # closed, which pynetdicom finds next
                select.select([self.connection.socket], [], [], _REST_SECONDS)

    def incoming(self) -> list[Transfer]:
        return list(self.transfers.values())

    def close(self, transfer: Transfer) -> None:
        transfer.discard()
        for message, other in list(self.transfers.items()):
            if other is transfer:
                del self.transfers[message]

    def _receive(self, context: int, data: bytes) -> str | None:
        if self.message is None:
            if max(self.msg_queue.qsize(), len(self.transfers)) >= _MOST_UNANSWERED:
                return "it sent requests without waiting for answers"
            self._answered.clear()
            self.message = DIMSEMessage()
            transfer = Transfer(self.assoc, self.message, self._folder, self._limits)
            self.message.data_set = self.transfers[self.message] = transfer
        message = self.message
        single = P_DATA()
        single.presentation_data_value_list.append((context, data))
        try:
            if data[0] & 1 and message.context_id is not None:
                return "it sent a second command in one message"
            if data[0] & 1 and message.encoded_command_set.tell() + len(data) > _LONGEST_COMMAND:
                return f"its command is over {_LONGEST_COMMAND:,} bytes"
            super().receive_primitive(single)
        except Exception:  # pynetdicom raises all kinds, and its messages may quote UIDs
            return "it sent a malformed message"
        if data[0] & 3 == 2 and self.message is message:  # pynetdicom would abort without a word
            return "it sent a malformed request"
        if isinstance(message, C_ECHO_RQ):
            self.transfers.pop(message, None)
        elif message.context_id is not None and not isinstance(message, C_STORE_RQ):
            return "it asked for something other than C-ECHO or C-STORE"
        return None


class Server(ThreadedAssociationServer):
    request_queue_size = 1024
    daemon_threads = True

    def __init__(
        self,
        *arguments: Any,
        incoming: Path,
        limits: Limits,
        attend: Callable[[Messages], AbstractContextManager[None]],
        **options: Any,
    ) -> None:
        self.incoming, self.limits, self.attend = incoming, limits, attend
        self.changed = threading.Condition()
        self.waiting: list[Connection] = []
        self.served: list[Messages] = []
        super().__init__(*arguments, **options)
        self.RequestHandlerClass = _Handler

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        assert self.socket
        accepted, address = self.socket.accept()
        if isinstance(self.ssl_context, ssl.SSLContext):
            accepted = self.ssl_context.wrap_socket(accepted, server_side=True, do_handshake_on_connect=False)
        return accepted, address

    def drain(self) -> None:
        """Stop accepting, let senders at work finish for a time, and hang up."""
        self.shutdown()
        deadline = time.monotonic() + self.limits.drain_seconds
        with self.changed:
            while self.waiting:
                cut_off(self.waiting.pop().socket)
            while time.monotonic() < deadline and any(map(_is_at_work, self.served)):
                self.changed.wait(0.05)
            for messages in self.served:
                cut_off(messages.connection.socket)
            self.changed.wait_for(lambda: not self.served, _SECONDS_TO_CLEAN_UP)


def _is_at_work(messages: Messages) -> bool:
    return bool(messages.transfers) or time.monotonic() < messages.connection.last_active + _PAUSE_BETWEEN_OBJECTS


class _Handler(RequestHandler):
    server: Server

    def handle(self) -> None:
        server = self.server
        connection = Connection(self.request, self.client_address[0], server.limits.idle_seconds)
        with self.request:
            with server.changed:
                server.waiting.append(connection)
                if len(server.waiting) > MOST_WAITING:  # the oldest goes, so silent ones can't keep a sender out
                    server.waiting.pop(0).drop("it was silent, and too many others are waiting")
            request = connection.opening_request()
            with server.changed:
                if connection not in server.waiting:
                    return
                server.waiting.remove(connection)
                if not request:
                    return
                association = self._create_association()
                association.dimse = messages = Messages(association, connection, server.incoming, server.limits)
                server.served.append(messages)
            try:
                with server.attend(messages):
                    self._serve(messages, request)
            finally:
                with server.changed:
                    server.served.remove(messages)
                    server.changed.notify_all()

    def _serve(self, messages: Messages, request: bytes) -> None:
        association = messages.assoc
        association.dul.event_queue.get_nowait()  # each transport announces the connection
        association.dul.socket = Transport(association, messages.connection, request)
        # pynetdicom's own timer follows the wall clock, and takes a slow disk for an idle caller.
        association.dul.idle_timer_expired = messages.connection.is_idle  # type: ignore[method-assign]
        evt.trigger(association, evt.EVT_CONN_OPEN, {"address": self.client_address})
        association.start()
        association._dul_ready.wait()
        association.dul.join()
        # After a malformed request, the association would hold its place until it timed out.
        association.dul.to_user_queue.put(None)  # type: ignore[arg-type]
        messages.stirred.set()
        association.join()
