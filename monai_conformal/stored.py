"""JSON files that carry their format and its version: calibrations and gates."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self, get_args

from pydantic import BaseModel, ConfigDict

from monai_conformal.errors import InputError, refuse_newer
from monai_conformal.files import read_text, write_text
from monai_conformal.settings import validated

MAX_MEGABYTES = 100
_MOST_SHOWN = 12


def in_lines(head: str, groups: Iterable[str]) -> str:
    """How a calibration or a gate shows itself."""
    lines = list(groups)
    rest = [f"and {len(lines) - _MOST_SHOWN:,} more groups"] * (len(lines) > _MOST_SHOWN)
    return "\n  ".join([head, *lines[:_MOST_SHOWN], *rest])


def is_stored_file(path: Path) -> bool:
    """Whether a file is a calibration or a gate, and not a policy. Unparsable .json counts as a damaged one."""
    data = _json_object(path)
    return path.suffix.lower() == ".json" if data is None else "format" in data


def _json_object(path: Path) -> dict[str, object] | None:
    text = read_text(path, MAX_MEGABYTES)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) else None


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class StoredFile(Stored):
    """A subclass declares the fields `format` and `format_version`, each as a `Literal`."""

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read the JSON file that `save` or a command wrote. Files of earlier releases can be read too.

        Args:
            path: the file to read.

        Raises:
            InputError: if the file is missing, damaged, of another kind, or written by a newer release.
        """
        (kind,), versions = (get_args(cls.model_fields[key].annotation) for key in ("format", "format_version"))
        data = _json_object(Path(path))
        if data is None or data.get("format") != kind:
            command = "calibrate" if kind == "calibration" else f"{kind} calibrate"
            raise InputError(f"{path} is not a {kind} file, or is incomplete. Give a file that `{command}` wrote.")
        refuse_newer(path, data.get("format_version"), max(versions))
        try:
            return validated(data, cls, path)
        except InputError as error:
            raise InputError(f"{error} The file is damaged or was edited: calibrate again.") from None

    def save(self, path: Path | str) -> None:
        """Write a JSON file that holds no patient identifier. An existing file is replaced.

        Args:
            path: the file to write. Missing folders are created.

        Raises:
            InputError: if `path` is a folder, or the file would be larger than 100 MB.
        """
        text = self.model_dump_json(indent=2) + "\n"
        if len(text.encode()) > MAX_MEGABYTES * 10**6:  # it could not be read again
            raise InputError(f"{path} would be past the limit of {MAX_MEGABYTES} MB. Use fewer groups or findings.")
        write_text(Path(path), text, shared=True)

    @cached_property
    def id(self) -> str:
        """A short hash of the content, by which reports identify this calibration or gate."""
        # Without defaults, so that a key added by a later release leaves it as it is.
        content = json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:12]
