"""C-STORE to a peer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from pydicom import Dataset, uid
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from monai_conformal.node.destinations import Destination
from monai_conformal.node.endpoint import Endpoint

_MOST_CONTEXTS = 128


class UnavailableError(Exception):
    """The peer takes nothing for now."""


class RefusedError(Exception):
    """The peer did not take this object, and may take others."""


class DroppedError(RefusedError):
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
    contexts = [build_context(*offer) for offer in sorted(offers)[:_MOST_CONTEXTS]]
    try:
        association = caller.associate(peer.host, peer.port, contexts, peer.ae_title, evt_handlers=caller.handlers)
    except OSError as error:
        raise UnavailableError(f"its host can't be reached ({error.strerror})") from None
    if association.is_rejected:
        answer = association.acceptor.primitive
        raise UnavailableError(f"it turned {caller.ae_title} away ({answer.reason_str if answer else 'no reason'})")
    if not association.is_established and not association.rejected_contexts:
        raise UnavailableError("it does not answer")
    try:
        yield partial(_store, association)
    finally:
        association.release()


def _store(association: Association, dataset: Dataset) -> None:
    if all(context.abstract_syntax != dataset.SOPClassUID for context in association.accepted_contexts):
        raise RefusedError(f"it does not take {dataset.SOPClassUID.name}")
    try:
        status = association.send_c_store(dataset).get("Status")
    except ValueError:
        raise RefusedError(f"it can't be sent as {dataset.file_meta.TransferSyntaxUID.name}") from None
    except RuntimeError:  # the association had ended already
        status = None
    if status is None:
        raise DroppedError("the connection was lost")
    if status >> 8 == 0xA7:
        raise UnavailableError(f"it is out of resources (status {status:04X})")
    if code_to_category(status) not in (STATUS_SUCCESS, STATUS_WARNING):
        raise RefusedError(f"it answered with status {status:04X}")
