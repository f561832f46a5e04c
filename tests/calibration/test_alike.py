"""Cases that share an answer have it worded once, and each still gets its own."""

import json

import numpy as np
import pandas as pd
import pytest

from monai_conformal import calibrate, predict
from monai_conformal.calibration import decision

pytestmark = pytest.mark.filterwarnings("ignore")

RATES = {"miss_rate": 0.1, "false_alarm_rate": 0.1}
CLASSES = {"findings": {"id": {"classes": ["c0", "c2"], **RATES}}}
CUTOFF = {"task": "regression", "unit": "a", "range": [0, 4], "findings": {"low": {"above": 2, **RATES}}}
POLICIES = {
    "multiclass": (CLASSES, 4),
    "many classes": (CLASSES, 40),
    "ordinal": ({"task": "ordinal", "classes": [f"c{n}" for n in range(5)]}, 5),
    "multilabel": ({"task": "multilabel"}, 5),
    "regression": (CUTOFF, 0),
}


def cases(count, classes, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes or 5, size=count)
    columns = {
        "id": [f'"{{{n}}}\\é' for n in range(count)],
        "site": rng.choice(["{0}", "Zürich", "", "rare"], count, p=[0.5, 0.4, 0.09, 0.01]),
        "age": rng.integers(30, 60 + 20 * seed, count),
        "outlier_score": rng.random(count),
    }
    if not classes:
        return pd.DataFrame(columns | {"label": labels, "pred": labels + rng.normal(size=count) * (0.5 + 3 * seed)})
    logits = (rng.normal(size=(count, classes)) + 2 * np.eye(classes)[labels]).round(1)
    return pd.DataFrame(
        columns | {"label": [f"c{n}" for n in labels]} | {f"logit_c{n}": x for n, x in enumerate(logits.T)}
    )


@pytest.mark.parametrize("name", POLICIES)
def test_lines_and_frames_say_what_each_decision_says(name, monkeypatch):
    monkeypatch.setattr(decision, "_VALUES_AT_ONCE", 1200)
    monkeypatch.setattr(decision, "_LINES_AT_ONCE", 70)
    policy, classes = POLICIES[name]
    calibration = calibrate(policy | {"alpha": 0.1, "groups": "site", "outlier_rate": 0.05}, cases(600, classes, 0))
    new = cases(700, classes, 1)
    new.iloc[::50, -1] = np.nan
    decisions = predict(calibration, new)
    each = list(decisions)
    assert {"unscored", "outlier", "outside_age", "small_group"} <= {note.code for one in each for note in one.notes}
    assert "".join(decision.json_lines(decisions)).splitlines() == [json.dumps(one.record()) for one in each]
    frame = decisions.to_frame()
    monkeypatch.setattr(type(calibration.task), "traits", lambda *_: None)
    pd.testing.assert_frame_equal(frame, decisions.to_frame(), check_exact=True)
    assert frame["id_" if "id" in calibration.findings else "id"].tolist() == new["id"].tolist()
    if not classes:
        measured = [(one.estimate, *(one.interval or (None, None))) for one in each]
        np.testing.assert_array_equal(frame[["estimate", "low_", "high"]], np.array(measured, float))
