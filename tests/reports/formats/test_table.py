import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

from pydicom import dcmread

from monai_conformal.reports.formats import DICOM_FORMATS, FORMATS, write_report
from tests.reports.examples import report


def test_reading_the_table_imports_no_torch():
    code = "import sys, monai_conformal.reports.formats; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_each_format_is_as_the_table_says_and_reads_only_the_observations_of_the_task(tmp_path):
    built = report()
    task = SimpleNamespace(observations=built.calibration.task.observations)
    paths = write_report(replace(built, calibration=SimpleNamespace(id=built.calibration.id, task=task)), tmp_path)
    assert list(paths) == [name for name, one in FORMATS.items() if not one.per_case]
    assert all(path.name.endswith(FORMATS[name].ending) for name, path in paths.items())
    for name in built.instances:
        written, one = dcmread(paths[name]), DICOM_FORMATS[name]
        assert (written.SOPClassUID, written.SeriesNumber) == (one.sop_class, one.series_number)
        assert ("PixelData" in written) == one.has_pixels
