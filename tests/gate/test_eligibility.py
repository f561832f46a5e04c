"""Drafts that the gate can't read, or has seen nothing like, are withheld, and the bound holds without them."""

from dataclasses import replace

import numpy as np
import pytest

from monai_conformal import Draft, InputError, apply_gate, calibrate_gate
from monai_conformal.gate.drafts import read_drafts
from monai_conformal.gate.eligibility import ILLEGIBLE
from monai_conformal.gate.release import OUTDATED
from tests.drafts import ABNORMAL, NORMAL, scored, worded
from tests.gate.test_guarantees import share_bad, within
from tests.needs import shared

NON_REPORTS = ["Error: model timed out", "Sorry, no image was provided.", "No idea.", "the heart is", "左侧大量气胸"]
OVERLAP = {"alignment": {"function": "word_overlap", "cutoff": 0.9}}
ONE_OF_EACH = {
    "labels": ({}, worded(400)),
    "a function": (OVERLAP, worded(400)),
    "own verdicts": ({}, [replace(one, aligned=one.reference == NORMAL) for one in worded(400)]),
    "a score and own verdicts": ({}, scored(400)),
    "a score and labels": (
        {},
        [replace(one, aligned=None, reference=NORMAL if one.aligned else ABNORMAL) for one in scored(400)],
    ),
}


def best(drafts):
    return replace(drafts[0], samples=(NORMAL,) * len(drafts[0].samples), score=drafts[0].score and 0.999)


@pytest.mark.parametrize("judged_by", ONE_OF_EACH)
def test_a_gate_for_chest_reports_withholds_other_texts(judged_by):
    policy, known = ONE_OF_EACH[judged_by]
    gate = calibrate_gate({"fdr": 0.5} | policy, known)
    report, *others = apply_gate(gate, [replace(best(known), text=text) for text in (NORMAL, *NON_REPORTS)])
    assert report.released
    assert {(one.released, one.notes) for one in others} == {(False, (ILLEGIBLE,))}


@pytest.mark.parametrize("text", ["Lima", "Impression: Melanoma.", "Kein Pneumothorax."])
@pytest.mark.parametrize("judged_by", ["a function", "own verdicts", "a score and own verdicts"])
def test_a_gate_for_other_texts_releases_them(judged_by, text):
    def reworded(draft):
        samples = tuple(text if one == NORMAL else "Oslo" for one in draft.samples)
        return replace(draft, text=text, samples=samples, reference=text if draft.reference == NORMAL else "Oslo")

    policy, known = ONE_OF_EACH[judged_by]
    gate = calibrate_gate({"fdr": 0.5} | policy, list(map(reworded, known)))
    assert apply_gate(gate, [reworded(best(known))])[0].released


def test_calibration_leaves_out_what_cannot_be_read():
    errors = [replace(one, text="No response.", reference=NORMAL) for one in worded(40, 1)]
    assert calibrate_gate({"fdr": 0.2}, worded(100) + errors).ineligible == 40


def test_no_draft_agrees_with_a_reference_that_cannot_be_read():
    draft = Draft("a", "Free air under the diaphragm.", score=1, reference="See the paper report.")
    assert calibrate_gate({"mode": "batch", "fdr": 0.2, "min_matches": 12}, [draft]).groups[0].bad_scores == (1,)


@pytest.mark.parametrize("mode", ["batch", "stream"])
def test_a_ready_score_on_another_scale_is_withheld(mode):
    gate = calibrate_gate({"mode": mode, "fdr": 0.5}, scored(400))
    releases = apply_gate(gate, [replace(one, score=5 + 95 * one.score) for one in scored(100, 1)])
    assert all(not one.released and "its value of 'score'" in one.notes[0] for one in releases)


def heavy_tailed(count, seed, ready):
    """A tenth are errors. The number often lies far out, and is then highest for the wrong drafts."""
    random = np.random.default_rng(seed)
    values = random.random(count) ** -3
    good = random.random(count) < np.where(values > 1e4, 0, 1 - values**-0.5)
    return [
        Draft(
            f"{seed}-{number}",
            NORMAL if number % 10 else "No response.",
            aligned=bool(good[number] and number % 10),
            attributes={"sex": "F"},
            **({"score": value} if ready else {"features": {"far": value, "near": -(value**-0.5)}}),
        )
        for number, value in enumerate(values.tolist())
    ]


@pytest.mark.parametrize("ready", [False, True])
@pytest.mark.parametrize("mode", ["batch", "stream"])
def test_the_bound_holds_with_errors_and_heavy_tails(mode, ready):
    shares, counts, far = [], [], 0
    for seed in range(40):
        new = heavy_tailed(600, 2 * seed + 1, ready)
        releases = apply_gate(calibrate_gate({"mode": mode, "fdr": 0.35}, heavy_tailed(300, 2 * seed, ready)), new)
        share, count = share_bad(releases, new)
        shares.append(share)
        counts.append(count)
        far += sum("unlike" in note for one in releases for note in one.notes)
    assert within(shares, 0.35) if mode == "batch" else within(np.array(shares) > 0.35, 0.1)
    assert far > 20
    assert np.mean(counts) > 100


def test_ordinary_drafts_are_seldom_ineligible():
    drafts = read_drafts(shared("data/iu_reports/drafts.csv"), referenced=True)
    releases = apply_gate(calibrate_gate({"mode": "batch", "fdr": 0.2}, drafts[::2]), drafts[1::2])
    assert sum("not reliable enough" not in note for one in releases for note in one.notes) < 0.01 * len(releases)


@pytest.mark.parametrize(
    ("judged_by", "tools", "is_outdated"),
    [
        ("labels", {"labeler": "rules-1"}, True),
        ("own verdicts", {"labeler": "rules-1"}, True),
        ("a score and labels", {}, True),
        ("a score and own verdicts", {}, False),
        ("a function", {}, False),
    ],
)
def test_only_a_gate_that_rests_on_the_earlier_labeler_is_outdated(judged_by, tools, is_outdated):
    policy, known = ONE_OF_EACH[judged_by]
    first = {"format_version": 1, "tools": tools, "ranges": ()}
    [release] = apply_gate(calibrate_gate({"fdr": 0.5} | policy, known).model_copy(update=first), [best(known)])
    assert (release.released, release.notes) == ((False, (OUTDATED,)) if is_outdated else (True, ()))


def test_a_gate_that_names_no_drafter_refuses_a_named_one():
    with pytest.raises(InputError, match=r"names no drafter.*gate calibrate"):
        apply_gate(calibrate_gate({"fdr": 0.5}, scored(100)), scored(1, drafter="abc"))


def test_a_drafter_is_known_with_or_without_the_digest_of_its_code():
    one, other = "abc+0123456789abcdef", "abc+fedcba9876543210"
    assert apply_gate(calibrate_gate({"fdr": 0.5}, scored(100, drafter="abc")), scored(1, drafter=one))
    with pytest.raises(InputError, match="was calibrated with the drafter"):
        apply_gate(calibrate_gate({"fdr": 0.5}, scored(100, drafter=one)), scored(1, drafter=other))
