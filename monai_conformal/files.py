"""Text as people save it, and output that is either whole or absent."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path

from charset_normalizer import from_bytes

from monai_conformal.errors import InputError

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700

# Left free, the library takes short Western European texts for other code pages. Of those that fit, the first
# counts: its own best guess reads some UTF-8 as Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def check_size(path: Path, most_megabytes: int) -> None:
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    if path.stat().st_size > most_megabytes * 10**6:
        raise InputError(
            f"{path} is larger than the limit of {most_megabytes} MB for this kind of file. Check that it is the right "
            f"file."
        )


def read_text(path: Path, most_megabytes: int) -> str:
    check_size(path, most_megabytes)
    matches = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False)
    match = min(matches, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)


@contextmanager
def replacing(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield an empty scratch file that takes the place of `path` once the block has succeeded.

    Only its owner can read it, unless it is `shared`: such a file holds no patient's data, and follows the umask.
    """
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a device, pipe or socket"
        raise InputError(f"{path} is {kind}. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        scratch.touch(0o666 if shared else PRIVATE_FILE, exist_ok=False)
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, shared: bool = False) -> None:
    with replacing(path, shared=shared) as scratch:
        scratch.write_text(text, encoding="utf-8")


def content_digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    return digest.hexdigest()[:32]
