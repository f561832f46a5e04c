import pytest
from pydicom import dcmread

from monai_conformal.reports.formats import SR_CLASSES, write_report
from monai_conformal.reports.formats.sr_forms import predecessors, sr_form
from monai_conformal.reports.values import source_instance
from tests.reports.examples import report, run

IODS = {"comprehensive_3d": "Comprehensive3DSR", "comprehensive": "ComprehensiveSR", "enhanced": "EnhancedSR"}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    reports = [report()]
    for _ in range(2):
        reports.append(report(replaces=reports[-1].record()))
    return [write_report(one, tmp_path_factory.mktemp("report"))["sr"] for one in reports]


@pytest.mark.parametrize("name", SR_CLASSES)
def test_each_class_is_valid_says_the_same_and_has_its_own_chain(chain, name):
    files = [sr_form(original, SR_CLASSES[name]) for original in chain]
    first, second, third = (source_instance(dcmread(file)) for file in files)
    assert [predecessors(dcmread(file)) for file in files] == [[], [first], [second]]
    assert (third.sop_instance_uid == dcmread(chain[2]).SOPInstanceUID) == (name == "comprehensive_3d")

    bridge = sr_form(chain[2], SR_CLASSES[name], [second, first])
    assert predecessors(dcmread(bridge)) == [second, first]
    assert dcmread(bridge).SOPInstanceUID != third.sop_instance_uid
    for file in (files[2], bridge):
        assert dcmread(file).ContentSequence == dcmread(chain[2]).ContentSequence
        _, lines = run("dciodvfy", file)
        assert IODS[name] in lines
        assert [line for line in lines if "Error" in line] == []
        status, lines = run("dsrdump", file)
        assert (status, [line for line in lines if line.startswith(("E:", "F:"))]) == (0, [])

    written = bridge.stat()
    assert sr_form(chain[2], SR_CLASSES[name], [second, first]).stat().st_ino == written.st_ino
