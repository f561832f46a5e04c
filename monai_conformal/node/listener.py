"""C-ECHO and C-STORE. Objects of any class and transfer syntax go to disk as they come, undecoded."""

import logging
import ssl
import threading
from ipaddress import ip_address
from pathlib import Path
from typing import Protocol, Self, cast

from pydicom import Dataset
from pynetdicom import _config, evt
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from monai_conformal.dicom.header import is_sound
from monai_conformal.errors import InputError
from monai_conformal.node.doors import Doors
from monai_conformal.node.endpoint import Endpoint
from monai_conformal.node.loop import described
from monai_conformal.node.server import Server
from monai_conformal.node.transfer import Messages, Transfer

log = logging.getLogger(__name__)

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_CALLER_NOT_RECOGNIZED = (1, 1, 3)
_LONGEST_COMMENT = 64


class _Keep(Protocol):
    def __call__(self, received: Path, caller: str, broken_off: bool = False) -> None: ...


class Listener(Endpoint):
    """Listens inside a `with` block. Leaving it lets transfers finish, for `limits.drain_seconds` at most.

    Args:
        doors: where to listen, and who may send what. Port 0 takes a free one, which `port` then tells.
        incoming: the folder for files that are being received.
        keep: takes a received file and the caller's AE title. Success is answered once it has returned.
            An image past a limit comes as a file that is cut short after its header, and is refused regardless.
            So does one whose connection ended first, with `broken_off`.
    """

    def __init__(self, doors: Doors, incoming: Path, keep: _Keep) -> None:
        address = doors.listen
        super().__init__(address.ae_title)
        self.host, self.port = address.host, address.port
        self.require_called_aet = True
        self.maximum_associations = doors.limits.associations
        self.network_timeout = doors.limits.idle_seconds
        self.add_supported_context(Verification)
        self.handlers += [
            (evt.EVT_REQUESTED, self._check_caller),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_REJECTED, self._rejected),
        ]
        self._doors = doors
        self._incoming = incoming
        self._keep = keep

    def __enter__(self) -> Self:
        _config.UNRESTRICTED_STORAGE_SERVICE = True
        context = self._doors.tls.context(ssl.Purpose.CLIENT_AUTH) if self._doors.tls else None
        try:
            server = self.make_server(
                (self.host, self.port),
                ssl_context=context,
                evt_handlers=self.handlers,
                server_class=Server,
                incoming=self._incoming,
                limits=self._doors.limits,
                on_break=self._broke_off,
            )
        except OSError as error:
            raise InputError(
                f"Can't listen on {self.host}:{self.port}: {error.strerror}. "
                "Give another port or host under listen in the node file, or stop the program that is using it."
            ) from None
        self._server = cast(Server, server)
        self._servers.append(server)
        bound, self.port = server.server_address[:2]
        warn_if_open(self._doors, bound)
        threading.Thread(target=server.serve_forever, name="Listener", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.drain()

    def _check_caller(self, event: evt.Event) -> None:
        requestor = event.assoc.requestor
        assert requestor.primitive
        title = requestor.primitive.calling_ae_title
        if not self._doors.allows(title, requestor.address):
            log.warning("%s turned %s at %s away: it is not among the callers", self.ae_title, title, requestor.address)
            event.assoc.acse.send_reject(*_CALLER_NOT_RECOGNIZED)
            event.assoc.kill()

    def _store(self, event: evt.Event) -> Dataset:
        caller = event.assoc.requestor.ae_title
        transfer = cast(Transfer, cast(C_STORE, event.request).DataSet)
        try:
            self._take(transfer, caller)
        except InputError as error:
            why = str(error).removeprefix(f"{transfer.path}: ")
            log.warning("Refused an object from %s: %s", caller, why)
            return _status(CANNOT_UNDERSTAND, why)
        except Exception as error:
            log.error("Could not keep an object from %s: %s", caller, described(error))
            return _status(OUT_OF_RESOURCES, "could not be stored. Send it again later.")
        finally:
            messages = cast(Messages, event.assoc.dimse)
            messages.connection.renew()
            messages.close(transfer)
            event.assoc.dul._idle_timer.restart()  # a slow disk is not the caller's idle time
        return _status(SUCCESS)

    def _take(self, transfer: Transfer, caller: str) -> None:
        file = transfer.finish()
        try:
            # What is left of a refused image reads as damaged. That of a document may not, and is no use.
            if not (transfer.refusal and is_sound(file)):
                self._keep(file, caller)
        except InputError:
            if not transfer.refusal:
                raise
        if transfer.refusal:
            raise InputError(transfer.refusal)

    def _broke_off(self, transfer: Transfer, caller: str) -> None:
        try:
            if stub := transfer.break_off():
                self._keep(stub, caller, broken_off=True)
        except Exception as error:
            log.error("Could not note that an object from %s broke off: %s", caller, described(error))

    def _rejected(self, event: evt.Event) -> None:
        if request := event.assoc.requestor.primitive:
            caller, called = request.calling_ae_title, request.called_ae_title
            busy = f"{self.maximum_associations} associations are open (limits.associations)"
            why = busy if called == self.ae_title else f"it called {called}"
            log.warning("%s turned %s away: %s", self.ae_title, caller, why)


def warn_if_open(doors: Doors, address: str) -> None:
    if ip_address(address).is_loopback:
        return
    if not doors.callers and not (doors.tls and doors.tls.authority):
        log.warning("Anyone who can reach %s may send images. Set callers, or tls with an authority.", address)
    if not doors.tls:
        log.warning("Images reach %s unencrypted. Set tls, unless the network is trusted.", address)


def _status(code: int, comment: str = "") -> Dataset:
    status = Dataset()
    status.Status = code
    if comment:
        status.ErrorComment = comment.split(". ")[0].encode("ascii", "replace").decode()[:_LONGEST_COMMENT]
    return status
