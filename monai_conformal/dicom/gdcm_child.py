"""The program that `gdcm_process` runs: it decodes one JPEG after another. It imports little, so that it starts fast.

A request is a line with a time limit, a length and the image's format, and then that many bytes. The answer is
whatever GDCM prints, a line with `DECODED` and a length, and that many bytes. Any failure ends the process.
"""

import faulthandler
import os
import signal
import sys
from contextlib import suppress

if sys.platform == "linux":
    import fcntl

DECODED = b"\0decoded "


def serve(lifeline: int) -> None:
    _end_with_parent(lifeline)
    _widen_pipes()
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    while line := requests.readline():
        seconds, length, photometric, *numbers = line.decode().split("\t")
        encoded = requests.read(int(length))
        faulthandler.dump_traceback_later(float(seconds), exit=True)  # its watchdog needs no GIL, which GDCM holds
        decoded = _decode(encoded, photometric, *map(int, numbers))
        faulthandler.cancel_dump_traceback_later()
        answers.write(b"\n%b%d\n" % (DECODED, len(decoded)))
        answers.write(decoded)
        answers.flush()
        del encoded, decoded  # it may wait for days


def _end_with_parent(lifeline: int) -> None:
    """Linux sends a fatal SIGIO when the pipe's other end closes. Elsewhere a hung decoder waits for its watchdog."""
    if sys.platform == "linux":
        signal.signal(signal.SIGIO, signal.SIG_DFL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _widen_pipes() -> None:
    """A slice then passes in one piece. The system may refuse, which only costs time."""
    if sys.platform == "linux":
        for pipe in (sys.stdin, sys.stdout):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 2**20)


def _decode(encoded: bytes, photometric: str, *numbers: int) -> bytes:
    import gdcm  # type: ignore[import-untyped]

    columns, rows, planar, samples, allocated, stored, signed = numbers
    fragment, fragments = gdcm.Fragment(), gdcm.SequenceOfFragments.New()
    fragment.SetByteStringValue(encoded)
    fragments.AddFragment(fragment)
    element = gdcm.DataElement(gdcm.Tag(0x7FE0, 0x0010))
    element.SetValue(fragments.__ref__())
    image = gdcm.Image()
    image.SetNumberOfDimensions(2)
    image.SetDimensions((columns, rows, 1))
    image.SetDataElement(element)
    colours = gdcm.PhotometricInterpretation
    image.SetPhotometricInterpretation(colours(colours.GetPIType(photometric)))
    image.SetPixelFormat(gdcm.PixelFormat(samples, allocated, stored, stored - 1, signed))
    image.SetPlanarConfiguration(planar)
    # Its one JPEG codec reads every process, whatever the syntax is called.
    image.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14))
    decoded: str = image.GetBuffer()
    return decoded.encode("utf-8", "surrogateescape")


if __name__ == "__main__":
    serve(int(sys.argv[1]))
