"""A pydicom plugin that decodes lossless and 12-bit JPEG with GDCM, in a process of its own.

On some damaged files GDCM aborts the process, and on others it only prints that the data is corrupt.
The child runs this file and imports little, so that it starts fast.
"""

import re
import subprocess
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydicom.pixels.decoders.base import DecodeRunner

_TIMEOUT_SECONDS = 120
_CORRUPT = re.compile(rb"Corrupt JPEG data: (?!\d extraneous)")  # sound encoders leave a few bytes of padding


def is_available(syntax: str) -> bool:
    """pydicom asks this of a plugin."""
    return True


def decode_frame(encoded: bytes, runner: "DecodeRunner") -> bytes:
    numbers = (
        runner.columns,
        runner.rows,
        runner.planar_configuration if runner.samples_per_pixel > 1 else 0,
        runner.samples_per_pixel,
        runner.bits_allocated,
        runner.bits_stored,
        runner.pixel_representation,
    )
    command = [sys.executable, "-P", __file__, str(runner.photometric_interpretation), *map(str, numbers)]
    child = subprocess.run(command, input=encoded, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True)
    if _CORRUPT.search(child.stderr):
        raise ValueError("the JPEG data is corrupt")
    return child.stdout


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
    sys.stdout.buffer.write(_decode(sys.stdin.buffer.read(), sys.argv[1], *map(int, sys.argv[2:])))
