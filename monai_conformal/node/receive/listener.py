"""C-ECHO and C-STORE. Objects of any class and transfer syntax go to disk as they come, undecoded."""

import logging
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Protocol, Self, cast

from pydicom import Dataset, uid
from pynetdicom import _config, evt
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from monai_conformal.dicom.header import is_sound
from monai_conformal.errors import InputError
from monai_conformal.node.config import ListenerConfig
from monai_conformal.node.loop import described
from monai_conformal.node.receive.association import Messages, Server
from monai_conformal.node.receive.intake import Intake
from monai_conformal.node.receive.senders import Sender, Senders
from monai_conformal.node.receive.throttle import Throttle
from monai_conformal.node.receive.transfer import Transfer
from monai_conformal.pacs.dimse import Endpoint

log = logging.getLogger(__name__)

# Uncompressed comes first: some senders offer a compression that they can't apply to the file in hand.
_BEST_FIRST = (
    (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian),
    (uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian),
    (
        *(uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless),
        *(uid.JPEG2000Lossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL),
    ),
    (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K),
)


def best_syntax(offered: list[uid.UID]) -> uid.UID:
    """Uncompressed, else lossless, else lossy, else one that we can't decode. Among equals, the sender's first."""
    return next((syntax for kind in _BEST_FIRST for syntax in offered if syntax in kind), offered[0])


SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_CALLER_NOT_RECOGNIZED = (1, 1, 3)
_LONGEST_COMMENT = 64


class _Keep(Protocol):
    def __call__(self, received: Path, caller: str, broken_off: bool = False) -> None: ...


class Listener(Endpoint):
    """Listens inside a `with` block. Leaving it lets transfers finish, for `limits.drain_seconds` at most.

    Args:
        config: where to listen, and who may send what. Port 0 takes a free one, which `port` then tells.
        incoming: the folder for files that are being received. `Spool.incoming_of` names it after this process.
        keep: takes a received file and the caller's AE title. Success is answered once it has returned.
            An image past a limit comes as a file that is cut short after its header, and is refused regardless.
            So does one whose connection ended first, with `broken_off`.
            An `Intake` also learns which studies are still being sent, and what was refused or cut off.
        is_scoring: whether this process is scoring a study. Several senders at once are then slowed down.
    """

    def __init__(
        self, config: ListenerConfig, incoming: Path, keep: _Keep, is_scoring: Callable[[], bool] = lambda: False
    ) -> None:
        address = config.listen
        super().__init__(address.ae_title)
        self.host, self.port = address.host, address.port
        self.require_called_aet = True
        self.maximum_associations = config.limits.associations
        self.network_timeout = config.limits.idle_seconds
        self.add_supported_context(Verification)
        self.handlers += [
            (evt.EVT_REQUESTED, self._requested),
            (evt.EVT_C_ECHO, self._echo),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_REJECTED, self._rejected),
        ]
        self._config = config
        self._incoming = incoming
        self._keep = keep
        self._senders = Senders(keep, incoming.stem, config) if isinstance(keep, Intake) else None
        self._sending: dict[Messages, Sender] = {}
        self._throttle = Throttle(lambda: len(self._sending) > 1 and is_scoring(), config.quiet_seconds)
        self._following = ExitStack()

    def __enter__(self) -> Self:
        _config.UNRESTRICTED_STORAGE_SERVICE = True
        context = self._config.tls.context(ssl.Purpose.CLIENT_AUTH) if self._config.tls else None
        try:
            server = self.make_server(
                (self.host, self.port),
                ssl_context=context,
                evt_handlers=self.handlers,
                server_class=Server,
                incoming=self._incoming,
                limits=self._config.limits,
                attend=self._attend,
            )
        except OSError as error:
            raise InputError(
                f"Can't listen on {self.host}:{self.port}: {error.strerror}. "
                "Give another port or host under listen in the node file, or stop the program that is using it."
            ) from None
        self._server = cast(Server, server)
        self._servers.append(server)
        bound, self.port = server.server_address[:2]
        warn_if_open(self._config, bound)
        if self._senders:
            self._following.enter_context(self._senders)
        threading.Thread(target=server.serve_forever, name="Listener", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._following.close()  # first, since silence at a closed port is no sign that a series has ended
        self._server.drain()

    def _requested(self, event: evt.Event) -> None:
        requestor = event.assoc.requestor
        assert requestor.primitive
        title = requestor.primitive.calling_ae_title
        if not self._config.allows(title, requestor.address):
            log.warning("%s turned %s at %s away: it is not among the callers", self.ae_title, title, requestor.address)
            event.assoc.acse.send_reject(*_CALLER_NOT_RECOGNIZED)
            event.assoc.kill()
        for context in requestor.primitive.presentation_context_definition_list:
            if context.abstract_syntax != Verification and context.transfer_syntax:
                context.transfer_syntax = [best_syntax(context.transfer_syntax)]  # pynetdicom takes the first

    @contextmanager
    def _attend(self, messages: Messages) -> Iterator[None]:
        if self._senders:
            self._sending[messages] = self._senders.open(messages.incoming)
        try:
            yield
        finally:
            for transfer in messages.incoming():
                self._broke_off(messages, transfer)
                messages.close(transfer)
            if sender := self._sending.pop(messages, None):
                sender.end(messages.assoc.is_released)

    def _echo(self, event: evt.Event) -> int:
        if sender := self._sending.get(cast(Messages, event.assoc.dimse)):
            sender.echoed()
        return SUCCESS

    def _store(self, event: evt.Event) -> Dataset:
        caller, messages = event.assoc.requestor.ae_title, cast(Messages, event.assoc.dimse)
        transfer = cast(Transfer, cast(C_STORE, event.request).DataSet)
        sender = self._sending.get(messages)
        try:
            with self._throttle.storing():
                status = self._answer(transfer, caller, sender)
                if sender and status.Status != SUCCESS:
                    sender.refuse(transfer, for_its_content=status.Status == CANNOT_UNDERSTAND)
            return status
        finally:
            messages.connection.renew()
            messages.close(transfer)

    def _answer(self, transfer: Transfer, caller: str, sender: Sender | None) -> Dataset:
        try:
            self._take(transfer, caller, sender)
        except InputError as error:
            why = str(error).removeprefix(f"{transfer.path}: ")
            log.warning("Refused an object from %s: %s", caller, why)
            return _status(CANNOT_UNDERSTAND, why)
        except Exception as error:
            log.error("Could not keep an object from %s: %s", caller, described(error))
            return _status(OUT_OF_RESOURCES, "could not be stored. Send it again later.")
        return _status(SUCCESS)

    def _take(self, transfer: Transfer, caller: str, sender: Sender | None) -> None:
        file = transfer.finish()
        keep = partial(sender.store, transfer) if sender else self._keep
        try:
            # What is left of a refused image reads as damaged. That of a document may not, and is no use.
            if not (transfer.refusal and is_sound(file)):
                keep(file, caller)
        except InputError:
            if not transfer.refusal:
                raise
        if transfer.refusal:
            raise InputError(transfer.refusal)

    def _broke_off(self, messages: Messages, transfer: Transfer) -> None:
        caller = messages.assoc.requestor.ae_title
        try:
            if stub := transfer.break_off():
                self._keep(stub, caller, broken_off=True)
        except Exception as error:
            log.error("Could not keep the header of an object from %s that broke off: %s", caller, described(error))
        if (sender := self._sending.get(messages)) and transfer.uid:
            sender.refuse(transfer, for_its_content=True)

    def _rejected(self, event: evt.Event) -> None:
        if request := event.assoc.requestor.primitive:
            caller, called = request.calling_ae_title, request.called_ae_title
            busy = f"{self.maximum_associations} associations are open (limits.associations)"
            why = busy if called == self.ae_title else f"it called the AE title {called}"
            log.warning("%s turned %s away: %s", self.ae_title, caller, why)


def warn_if_open(config: ListenerConfig, address: str) -> None:
    if ip_address(address).is_loopback:
        return
    if not config.callers and not (config.tls and config.tls.authority):
        log.warning("Anyone who can reach %s may send images. Set callers or tls.authority in the node file.", address)
    if not config.tls:
        log.warning("Images reach %s unencrypted. Set tls in the node file, unless the network is trusted.", address)


def _status(code: int, comment: str = "") -> Dataset:
    status = Dataset()
    status.Status = code
    if comment:
        status.ErrorComment = comment.split(". ")[0].encode("ascii", "replace").decode()[:_LONGEST_COMMENT]
    return status
