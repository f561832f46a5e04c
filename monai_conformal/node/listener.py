"""C-ECHO and C-STORE. Objects of any class and transfer syntax go to disk as they come, undecoded."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

from pynetdicom import _config, dimse_messages, evt
from pynetdicom.association import Association
from pynetdicom.dul import DULServiceProvider
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from monai_conformal.errors import InputError
from monai_conformal.node.doors import Doors
from monai_conformal.node.endpoint import Endpoint
from monai_conformal.node.loop import described
from monai_conformal.node.spool import PARTIAL

log = logging.getLogger(__name__)

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_SECONDS_TO_FINISH = 3


class Listener(Endpoint):
    """Listens inside a `with` block.

    Args:
        doors: where to listen. Port 0 takes a free one, which `port` then tells.
        incoming: the folder for files that are being received.
        keep: takes a received file and the caller's AE title. Success is answered once it has returned.
    """

    def __init__(self, doors: Doors, incoming: Path, keep: Callable[[Path, str], None]) -> None:
        address = doors.listen
        super().__init__(address.ae_title)
        self.host, self.port = address.host, address.port
        self.require_called_aet = True
        self.maximum_associations = 64
        self.add_supported_context(Verification)
        self.handlers += [
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_REJECTED, self._rejected),
            (evt.EVT_CONN_CLOSE, self._closed),
        ]
        self._incoming = incoming
        self._keep = keep
        self._receiving: dict[Association, IO[bytes]] = {}

    def __enter__(self) -> Self:
        _config.STORE_RECV_CHUNKED_DATASET = _config.UNRESTRICTED_STORAGE_SERVICE = True
        vars(dimse_messages)["NamedTemporaryFile"] = _file_for_dataset
        try:
            self.start_server((self.host, self.port), block=False, evt_handlers=self.handlers)
        except OSError as error:
            raise InputError(
                f"Can't listen on {self.host}:{self.port}: {error.strerror}. "
                "Give another port or host under listen in the node file, or stop the program that is using it."
            ) from None
        self.port = self._servers[0].server_address[1]
        return self

    def __exit__(self, *_: object) -> None:
        self._servers[0].shutdown()
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for association in self.active_associations:
            if association.is_established:
                association.join(max(0, deadline - time.monotonic()))
        self.hang_up()

    def begin_file(self, association: Association) -> IO[bytes]:
        file = tempfile.NamedTemporaryFile("wb", suffix=PARTIAL, dir=self._incoming, delete=False)  # noqa: SIM115
        self._receiving[association] = file
        return file

    def _store(self, event: evt.Event) -> int:
        caller = event.assoc.requestor.ae_title
        try:
            self._keep(event.dataset_path, caller)
        except InputError as error:
            log.warning("Refused an object from %s: %s", caller, str(error).removeprefix(f"{event.dataset_path}: "))
            return CANNOT_UNDERSTAND
        except Exception as error:
            log.error("Could not keep an object from %s: %s", caller, described(error))
            return OUT_OF_RESOURCES
        return SUCCESS

    def _rejected(self, event: evt.Event) -> None:
        if request := event.assoc.requestor.primitive:
            caller, called = request.calling_ae_title, request.called_ae_title
            why = "too many connections are open" if called == self.ae_title else f"it called {called}"
            log.warning("%s turned %s away: %s", self.ae_title, caller, why)

    def _closed(self, event: evt.Event) -> None:
        """Drop what a sender left half sent."""
        if file := self._receiving.pop(event.assoc, None):
            Path(file.name).unlink(missing_ok=True)
            file.close()


def _file_for_dataset(**options: Any) -> IO[bytes]:
    """pynetdicom has no setting for where it receives. The system's temporary folder is shared, and often in memory."""
    thread = threading.current_thread()
    if isinstance(thread, DULServiceProvider) and isinstance(thread.assoc.ae, Listener):
        return thread.assoc.ae.begin_file(thread.assoc)
    return tempfile.NamedTemporaryFile(**options)
