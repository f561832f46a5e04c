import pytest
from monai.data import list_data_collate

from monai_conformal.errors import InputError
from monai_conformal.handlers import CalibrationSaver
from monai_conformal.metrics import GroupCoverageMetric, GroupDisparityMetric, GroupSetSizeMetric
from monai_conformal.metrics.groups import compute_group_means
from monai_conformal.transforms import ConformalDecisiond
from tests.evaluators import CLASSES, POLICY, calibrated, run, simulated


def decided(calibration, cases):
    batch = list_data_collate(cases)
    return ConformalDecisiond(calibration=calibration)(batch | {"pred": batch["image"]})


def test_group_means():
    groups = [{"sex": "M"}, {"sex": "F"}, {"sex": "M"}]
    assert compute_group_means([1, 5, 2], groups) == {"sex=F": 5, "sex=M": 1.5}
    assert compute_group_means([1, 2], [{}, {}]) == {"all": 1.5}


def test_coverage_holds_in_each_group_from_handler_to_metric(tmp_path):
    """About 75 cases calibrate each group 12 times, and 1,200 test it: the standard error is 0.018."""
    metric = GroupCoverageMetric("min")
    for seed in range(12):
        saver = CalibrationSaver(POLICY, tmp_path / "calibration.json", CLASSES)
        run(simulated(300, seed), batch_size=300, decollate=False, val_handlers=[saver])
        metric(decided(saver.calibration, simulated(400, 100 + seed)))
    result = metric.aggregate()
    assert len(result.per_group) == 4
    assert result.value == min(result.per_group.values()) > 0.8 - 3 * 0.018
    assert result.per_case.mean() < 0.95


def test_other_groups_are_read_as_a_policy_reads_them_and_skipped_images_do_not_count():
    calibration = calibrated(simulated(300))
    cases = [case | {"demographics": "{}"} for case in simulated(4, seed=1)]
    for case, sex in zip(cases, ["F", "female", "", "M"], strict=True):
        case["sex"] = sex
    cases[3]["demographics"] = '{"skipped": "not an image"}'
    metric = GroupSetSizeMetric(groups="sex")
    metric(decided(calibration, cases))
    result = metric.aggregate()
    assert result.per_group.keys() == {"sex=F", "sex=unknown"}
    assert result.per_case.isnan().tolist() == [False, False, False, True]
    metric.reset()
    with pytest.raises(InputError, match="no case"):
        metric.aggregate()


@pytest.mark.parametrize("options", [{"measure": "size"}, {"per": "pair"}, {"groups": [{"atribute": "sex"}]}])
def test_a_misspelt_option_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        GroupDisparityMetric(**options)
