"""A pydicom plugin that decodes lossless and 12-bit JPEG with GDCM, in processes of its own.

On some damaged files GDCM aborts the process, and on others it only prints that the data is corrupt. Starting a child
takes twenty times as long as decoding a slice, so a child is kept until it fails. It serves one thread at a time.
"""

import atexit
import os
import re
import subprocess
import sys
from contextlib import suppress
from io import FileIO
from threading import RLock
from time import monotonic
from typing import cast

from pydicom.pixels.decoders.base import DecodeRunner

from monai_conformal.dicom import gdcm_child

MOST_KEPT = 4

_TIMEOUT_SECONDS = 120.0
_COMMAND = [sys.executable, "-P", gdcm_child.__file__]
# glibc would hand each frame's buffers back to the system, and page in new ones for the next.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**24), "MALLOC_TRIM_THRESHOLD_": str(2**25)}
_CORRUPT = re.compile(rb"Corrupt JPEG data: (?!\d extraneous)")  # sound encoders leave a few bytes of padding

_lock = RLock()  # held across a fork, so that the new process knows every pipe that it inherits
_children: set["_Child"] = set()
_idle: list["_Child"] = []


class _Child:
    def __init__(self) -> None:
        with _lock:
            theirs, ours = os.pipe()
            self._lifeline = FileIO(ours, "w")
            with FileIO(theirs):
                self._process = subprocess.Popen(
                    [*_COMMAND, str(theirs)],
                    bufsize=0,  # a buffer has a lock and content, which a fork would copy
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=_KEEP_MEMORY | os.environ,
                    pass_fds=[theirs] if sys.platform == "linux" else [],
                )
            self._requests, self._answers = cast(FileIO, self._process.stdin), cast(FileIO, self._process.stdout)
            _children.add(self)

    def decode(self, request: bytes) -> bytearray:
        """It is kept only after a success: whatever else happened may have harmed it, or left half a message."""
        try:
            self._send(request)
            decoded = self._receive()
        except BaseException:
            self.stop()
            raise
        with _lock:
            if len(_idle) < MOST_KEPT:
                _idle.append(self)
                return decoded
        self.stop()
        return decoded

    def _send(self, request: bytes) -> None:
        rest = memoryview(request)
        while rest:
            rest = rest[self._requests.write(rest) :]

    def _receive(self) -> bytearray:
        while not (line := self._answers.readline()).startswith(gdcm_child.DECODED):
            if not line:
                raise EOFError("the decoder has ended")
            if _CORRUPT.search(line):
                raise ValueError("the JPEG data is corrupt")
        decoded = bytearray(int(line.removeprefix(gdcm_child.DECODED)))
        rest = memoryview(decoded)
        while rest:
            if not (count := self._answers.readinto(rest)):
                raise EOFError("the decoder has ended")
            rest = rest[count:]
        return decoded

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.let_go()

    def let_go(self) -> None:
        with _lock:
            for pipe in (self._requests, self._answers, self._lifeline):
                pipe.close()
            self._process.poll()  # after a fork, this tells Popen that there is nothing to wait for
            _children.discard(self)


def is_available(syntax: str) -> bool:
    """pydicom asks this of a plugin."""
    return True


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytearray:
    numbers = (
        runner.columns,
        runner.rows,
        runner.planar_configuration if runner.samples_per_pixel > 1 else 0,
        runner.samples_per_pixel,
        runner.bits_allocated,
        runner.bits_stored,
        runner.pixel_representation,
    )
    photometric = " ".join(str(runner.photometric_interpretation).split())
    request = "\t".join(map(str, (_TIMEOUT_SECONDS, len(encoded), photometric, *numbers))).encode() + b"\n" + encoded
    with _lock:
        kept = _idle.pop() if _idle else None
    if kept:
        start = monotonic()
        # It may have been killed as it waited, or harmed by an earlier file. Only a new child's failure is this file's.
        with suppress(EOFError, OSError, ValueError):
            return kept.decode(request)
        if monotonic() - start >= _TIMEOUT_SECONDS:
            raise TimeoutError("the decoder hung")
    return _Child().decode(request)


@atexit.register
def stop_idle() -> None:
    """A child that is at work ends when our pipes close."""
    with _lock:
        while _idle:
            _idle.pop().stop()


def _disown() -> None:
    """A forked worker starts its own children, and must not keep its parent's alive."""
    for child in list(_children):
        child.let_go()
    _idle.clear()
    _lock.release()


if sys.platform != "win32":
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_disown)
