"""Which of a report's files go to which destination, and in which form."""

from collections.abc import Mapping
from pathlib import Path

from monai_conformal.node.destinations import Destination
from monai_conformal.reports.sr_forms import SR_CLASSES, sr_form


def file_key(kind: str, destination: str) -> str:
    """Among a report's files, the form that this destination gets in place of the usual one."""
    return f"{kind} for {destination}"


def outgoing(
    destinations: Mapping[str, Destination], files: dict[str, Path]
) -> tuple[dict[str, Path], list[tuple[str, str]]]:
    """A report's files by kind, with the forms that destinations ask for, and each (destination, kind) to send."""
    sends: list[tuple[str, str]] = [
        (name, kind) for name, one in destinations.items() for kind in dict.fromkeys(one.kinds)
    ]
    forms = {
        file_key("sr", name): sr_form(files["sr"], SR_CLASSES[one.sr_class])
        for name, one in destinations.items()
        if "sr" in one.kinds and one.sr_class != "comprehensive_3d"
    }
    return files | forms, sends
