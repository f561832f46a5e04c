"""How much one large object adds to the listener's peak memory. Needs Linux and DCMTK's storescu.

It sends over loopback. On two x86-64 cores, a multi-frame image of 500 MB added 0.2 MB, the same image deflated 3.4 MB,
and an encapsulated PDF 3.5 MB.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from pydicom import Dataset, FileMetaDataset, uid
from sqlalchemy import URL

from monai_conformal.node.config import Listen, ListenerConfig
from monai_conformal.node.receive.intake import Intake
from monai_conformal.node.receive.listener import Listener
from monai_conformal.node.store.database import open_database
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.spool import Spool

ALLOWED_MEGABYTES = 100
CASES = [("image", "-xe"), ("image, deflated", "-xd"), ("document", "-xe")]


def write_object(path: Path, megabytes: int, is_image: bool) -> Path:
    """The bulk is a hole in the file, so that making it takes no memory."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = uid.BreastTomosynthesisImageStorage if is_image else uid.EncapsulatedPDFStorage
    dataset.SOPInstanceUID, dataset.SeriesInstanceUID, dataset.StudyInstanceUID = (uid.generate_uid() for _ in "123")
    if is_image:
        dataset.Rows, dataset.Columns, dataset.NumberOfFrames, dataset.BitsAllocated = 1000, 500, megabytes, 16
    dataset.save_as(path, enforce_file_format=True)
    with path.open("ab") as file:
        file.write(b"\xe0\x7f\x10\0OW\0\0" if is_image else b"\x42\0\x11\0OB\0\0")
        file.write((megabytes * 10**6).to_bytes(4, "little"))
        file.truncate(file.tell() + megabytes * 10**6)
    return path


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=500)
    megabytes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        spool = Spool(Path(folder, "storage"))
        with (
            spool.claimed(),
            open_database(URL.create("sqlite", database=str(spool.database))) as engine,
            Listener(
                ListenerConfig(listen=Listen(port=0)), spool.incoming, Intake(Ledger(engine), spool, lambda: None)
            ) as node,
        ):

            def send(size: int, kind: str, offer: str) -> None:
                file = write_object(Path(folder, "object.dcm"), size, kind != "document")
                subprocess.run(
                    ["storescu", "-R", offer, "-aec", "CONFORMAL", node.host, str(node.port), file], check=True
                )

            send(1, *CASES[0])
            before = peak_megabytes()
            print(f"Peak after a 1 MB image: {before:.0f} MB")
            for kind, offer in CASES:
                send(megabytes, kind, offer)
                print(f"After a {megabytes} MB {kind}: {peak_megabytes() - before:+.1f} MB")
    return int(peak_megabytes() - before >= ALLOWED_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
