import logging

import pytest
import torch
from ignite.engine import Engine
from monai.data import list_data_collate
from monai.transforms import Activationsd, AsDiscreted, Compose

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError
from monai_conformal.handlers import CalibrationSaver
from monai_conformal.transforms import ConformalDecision
from tests.evaluators import CLASSES, POLICY, calibrated, evaluator, run, simulated, with_labels

CASES = simulated(99)
EXPECTED = calibrated(CASES).id


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calibration.json"


def saved(path, cases=CASES, saver=(), **options):
    run(cases, val_handlers=[CalibrationSaver(POLICY, path, CLASSES, **dict(saver))], **options)
    return Calibration.load(path)


@pytest.mark.parametrize("decollate", [True, False])
@pytest.mark.parametrize("form", ["index", "name", "column", "one-hot", "list"])
def test_it_saves_what_calibrate_gives(path, decollate, form):
    assert saved(path, with_labels(CASES, form), decollate=decollate).id == EXPECTED


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(path, dtype):
    assert saved(path, dtype=dtype).id == calibrated(CASES, dtype=dtype).id


def test_it_takes_the_logits_whatever_the_postprocessing_does(path):
    steps = Compose([Activationsd("pred", softmax=True), AsDiscreted("pred", argmax=True, to_onehot=3)])
    assert saved(path, postprocessing=steps).id == EXPECTED


def test_a_plain_ignite_engine_will_do(path):
    engine = Engine(lambda engine, batch: {"pred": batch["image"]})
    CalibrationSaver(POLICY | {"classes": CLASSES}, path).attach(engine)
    engine.run([list_data_collate(CASES[:50]), list_data_collate(CASES[50:])])
    assert Calibration.load(path).id == calibrated(CASES, POLICY | {"classes": CLASSES}).id


@pytest.mark.parametrize(("listed", "classes"), [(["ill"], ()), (["ill"], ["ill"]), ([], ["ill"])])
def test_beside_a_single_output_the_label_0_means_without_it(path, listed, classes):
    labels, engine = (torch.arange(90) % 3 == 0).long(), Engine(lambda engine, batch: batch)
    findings = {"ill": {"classes": ["ill"], "miss_rate": 0.1, "false_alarm_rate": 0.1}}
    policy = {"alpha": 0.1, "classes": listed, "one_per_patient": False, "findings": findings}
    logits = (4.0 * labels - 2 + torch.linspace(-1, 1, 90))[:, None]
    CalibrationSaver(policy, path, classes).attach(engine)
    engine.run([{"pred": logits, "label": labels}])
    decide = ConformalDecision(path)
    assert [decide(torch.tensor([logit])).findings["ill"] for logit in (-4.0, 4.0)] == ["ruled_out", "ruled_in"]


def test_each_run_starts_afresh_with_the_weights_of_its_time(path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("monai_conformal.handlers.calibration"), "propagate", True)
    network = torch.nn.PReLU(init=1)
    saver = CalibrationSaver(POLICY, path, CLASSES, model=network)
    engine = evaluator(CASES, network, val_handlers=[saver])
    engine.run()
    first = saver.calibration
    torch.nn.init.constant_(network.weight, 0.5)
    engine.run()
    assert "sex F" in caplog.text
    scaled = [case | {"image": network(case["image"]).detach()} for case in CASES]
    assert Calibration.load(path).id == calibrated(scaled, model=saver.calibration.model).id
    case = (CASES[0]["image"], {"sex": "F", "age": 40})
    assert ConformalDecision(path, model=network)(*case).set
    with pytest.raises(InputError, match=first.model):
        ConformalDecision(first, model=network)(*case)


def test_blank_and_skipped_images_are_left_out(path):
    cases = [case | {"is_blank": False, "demographics": "{}"} for case in CASES + simulated(2, seed=1)]
    cases[-1]["is_blank"] = True
    cases[-2]["demographics"] = '{"skipped": "view is not PA"}'
    with pytest.warns(UserWarning, match=r"view is not PA \(1\); blank \(1\)"):
        assert saved(path, cases).id == EXPECTED
    with pytest.raises(InputError, match="No image is left"):
        saved(path, cases[-2:])


def test_a_network_that_ends_in_softmax_must_be_declared(path):
    with pytest.raises(InputError, match="scores='probabilities'"):
        saved(path, network=torch.nn.Softmax(dim=1))
    assert not path.exists()
    calibration = saved(path, network=torch.nn.Softmax(dim=1), saver={"scores": "probabilities"})
    assert list(calibration.classes) == CLASSES


def test_a_policy_with_the_classes_in_another_order_is_refused(path):
    with pytest.raises(InputError, match="in the network's order"):
        CalibrationSaver(POLICY | {"classes": CLASSES[::-1]}, path, CLASSES)


def without(*names):
    return [{key: value for key, value in case.items() if key not in names} for case in CASES]


def test_cases_without_ids_are_accepted_with_a_warning(path):
    with pytest.warns(UserWarning, match="patient_id"):
        saved(path, without("id", "patient_id"))


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        (without("label"), "true class"),
        (without("sex"), "need sex"),
        ([case | {"label": 3} for case in CASES], "label 3 is not a class"),
        ([case | {"label": -1} for case in CASES], "label -1 is not a class"),
        ([case | {"label": "d"} for case in CASES], "label 'd' is not a class"),
        ([case | {"label": torch.tensor([1, 1, 0])} for case in CASES], "one-hot"),
        ([*CASES[1:], CASES[0] | {"image": torch.full((3,), torch.nan)}], "0-0"),
    ],
)
def test_bad_data_leaves_the_old_file(path, cases, message):
    path.write_text("old")
    with pytest.raises(InputError, match=message):
        saved(path, cases)
    assert path.read_text() == "old"
