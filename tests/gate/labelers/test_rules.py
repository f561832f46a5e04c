import hashlib
import itertools
import random
import re
import runpy
from pathlib import Path

import pytest
import yaml

from monai_conformal.gate.labelers.base import LABELS, NO_FINDING, NO_LABELS
from monai_conformal.gate.labelers.rules import FINGERPRINT, RuleLabeler, is_legible
from monai_conformal.gate.labelers.sentences import cached_if_short, sentences
from tests import needs

NORMAL, AIR, FLUID, TUBE = NO_FINDING, "Pneumothorax", "Pleural Effusion", "Support Devices"
READINGS = yaml.safe_load(Path(__file__).with_name("readings.yaml").read_text(encoding="utf-8"))

# The labels, with "?" after an uncertain one, and texts that must get exactly those.
CASES = {
    (): ["", " \n. ", "xxxx .", "Neumotórax derecho.", "Indication: pneumothorax", "Free air under the diaphragm.",
         "No acute findings, e.g.", "No pneumothorax. Pneumomediastinum.", "No effusion, small pericardial effusion."],
    (NORMAL,): [
        "No finding.", "NO PNEUMOTHORAX", "No effusion, oedema, large pneumothorax or rib fracture.",
        "no consolidation large effusion or pneumothorax . heart normal .", "The heart is not enlarged.",
        "The left pneumothorax has resolved.", "Resolved left pneumothorax.", "Pneumothorax: none",
        "Pneumothorax:\nNone.", "Interval resolution of the small left effusion.", "Pneumothorax is no longer seen.",
        "The chest drain and the central line have been removed.", "No sign of\npneumothorax or pleural\neffusion.",
        "No opacity at the left base to suggest pneumonia.", "No opacity concerning for pneumonia.",
        "INDICATION: Rule out pneumothorax. Known effusion.\nFINDINGS: Lungs are clear.",
        "history : pneumonia . findings : lungs are clear .", "Clinical details\n?pneumothorax\nFindings\nNormal.",
        "No moderate to large pneumothorax.", "No suspicious nodule.", "I do not see a pneumothorax.",
        "Neither effusion nor pneumothorax is present.", "No cardiac enlargement.", "No right-sided pneumothorax.",
        "There is no longer a pneumothorax.", "No acute, displaced fracture.",
        "No effusion, pneumothorax.", "No clear evidence of pneumothorax.", "No convincing pneumothorax.",
        "No complication (e.g., pneumothorax).", "No immediate complication, such as a pneumothorax.",
        "No acute abnormality incl. pneumothorax or effusion.", "No evidence of infection, eg consolidation.",
        "No complication (e.g.pneumothorax, pleural effusion or consolidation).", "No rt pneumothorax.",
    ],
    (AIR,): [
        "Pneumothorax.", "No effusion, small left pneumothorax", "no effusion small left pneumothorax .",
        "no change in the pneumothorax", "No significant interval change in left pneumothorax.",
        "No effusion, pneumothorax is unchanged.", "No effusion, pneumothorax noted.", "No effusion\nPneumothorax",
        "no effusion\npneumothorax", "1. No effusion 2. Pneumothorax", "- no effusion - pneumothorax",
        "Pneumothorax has not resolved.", "The pneumothorax has almost completely resolved.",
        "Near-complete resolution of the pneumothorax.", "Pneumothorax, not seen on the prior film.",
        "Pneumothorax not previously seen.", "Pneumothorax after chest tube removal.",
        "Chest drain removed, pneumothorax persists.", "Removal of the drain and new pneumothorax.",
        "The effusion has resolved and there is a pneumothorax.", "large pneumothorax lung markings absent",
        "No lung markings at the apex, consistent with pneumothorax.", "No shift from the pneumothorax.",
        "No tension component to the pneumothorax.", "no acute findings pneumothorax .", "no shift large pneumothorax",
        "History: fall. Right pneumothorax.", "History: fall\nRight pneumothorax\nImpression: as above",
        "Follow up to ensure resolution of the pneumothorax.", "Pneumothorax without effusion.", "Left PTX",
        "Trachea not deviated, pneumothorax.", "No effusion but pneumothorax.", "Pneumo\u00adthorax", "pnuemothorax",
        "No effusion. 2.5 cm hydropneumothorax.", "No effusion or consolidation and a pneumothorax on the left.",
        "Resolution of effusion, pneumothorax.", "No enlargement of the pneumothorax.",
        "No effusion, subtle pneumothorax.", "no effusion extensive pneumothorax",
        "No effusion or consolidation, pneumothorax.", "No effusion, left pneumothorax, no mass or nodule.",
        "No new effusion or change in pneumothorax.", "No evidence of tension in the known pneumothorax.",
        "No pneumothorax on the right, but a small one on the left.",
        "The pneumothorax has resolved on the left but persists on the right.",
        "No pneumothorax on the rt, small on the lt.", "No pneumothorax on the lt., large on the rt.",
        "No pneumothorax on the rt. Small on the lt.", "No effusion on the rt. Pneumothorax.",
        "Shift: no sig. Pneumothorax: large.", "No lung markings at the apex, i.e. pneumothorax.",
        "No effusion, several findings including pneumothorax.", "No change in the findings, e.g. pneumothorax.",
        "No effusion with complications such as pneumothorax.", "Not without complications, including pneumothorax.",
        "History: lung cancer, no RT. There is a large right pneumothorax.", "Lobectomy without RT. Pneumothorax.",
        "No rt. pneumothorax; lt. is unchanged.", "No pneumothorax on the rt. but lt. is large.",
        "Prior CT neg. For new right pneumothorax, see the report.", "No effusion, sig ptx.",
        "Effusion - no\nRight pneumothorax", "Pneumothorax not seen on the rt. Lt. 2 cm.",
    ],
    (AIR + "?",): [
        "Possible pneumothorax.", "A pneumothorax cannot be excluded.", "Cannot rule out pneumothorax.",
        "Pneumothorax is not entirely excluded.", "?pneumothorax", "Pneumothorax?", "Rule out pneumothorax.",
        "No pneumothorax yesterday, but it is now present.", "No effusion, apical pneumothorax or bulla.",
        "No pneumothorax at 6 a.m., now present.", "Possible complication, e.g. pneumothorax.",
        "The pneumothorax on the right has resolved, but not on the left.",
        "Pneumothorax on the lt has resolved, not on the rt.", "Pneumothorax at the left absent on the right.",
    ],
    (FLUID,): ["Pleural effusion.", "Left haemothorax.", "Effusions are unchanged, no pneumothorax."],
    ("Lung Opacity",): ["Airspace opacity.", "Patchy shadowing in the left lower zone."],
    ("Lung Opacity", "Atelectasis?", "Pneumonia?"): ["Basal opacity may be atelectasis or pneumonia."],
    ("Cardiomegaly",): ["Cardiomegaly.", "no effusion heart is enlarged .", "Enlargement of the cardiac silhouette."],
    ("Enlarged Cardiomediastinum",): ["Widened mediastinum.", "Mediastinal widening.", "Enlarged cardiomediastinum."],
    (TUBE, NORMAL): ["ETT ends 4 cm above the carina. No pneumothorax.", "Right IJ line in the SVC."],
    (TUBE, "Edema", FLUID): ["Swan-Ganz catheter in place, worsening pulmonary oedema and layering effusions."],
    ("Lung Lesion",): ["Nodule.", "Mass.", "Spiculated tumour."],
    ("Pleural Other",): ["Pleural thickening."],
    ("Fracture",): ["No pneumothorax, healed rib fractures."],
    ("Consolidation", "Atelectasis"): ["Left lower lobe collapse and consolidation."],
}  # fmt: skip
DENIALS = ["no effusion", "no consolidation or oedema", "without mediastinal shift", "the effusion has resolved",
           "no acute bony abnormality", "drain removed", "negative for fracture", "heart not enlarged",
           "removal of the drain", "lungs are free of infiltrate"]  # fmt: skip
ASSERTIONS = ["small left pneumothorax", "there is a pneumothorax", "pneumothorax persists", "large pneumothorax",
              "no change in the pneumothorax", "pneumothorax on the right", "new pneumothorax", "stable pneumothorax",
              "pneumothorax is present", "pneumothorax has increased", "2 cm pneumothorax"]  # fmt: skip
JOINTS = [", ", " ", ". ", " . ", "; ", "\n", "\r\n", " and ", " but ", " - ", ", with "]


def label(text):
    return RuleLabeler()([text])[0]


def written(text):
    labels = label(text)
    return sorted([*labels.positive, *(name + "?" for name in labels.uncertain)])


def mixtures():
    for denial, joint, assertion in itertools.product(DENIALS, JOINTS, ASSERTIONS):
        yield denial + joint + assertion
        yield assertion + joint + denial


@pytest.mark.parametrize(("text", "expected"), [(text, names) for names, texts in CASES.items() for text in texts])
def test_constructed_sentences(text, expected):
    assert written(text) == written(text.upper()) == sorted(expected)


@pytest.mark.parametrize(("word", "short"), [("left", "lt"), ("right", "rt")])
def test_an_abbreviated_side_reads_like_the_word(word, short):
    texts = [text for kind in READINGS.values() for own in kind.values() for text in own if word in text]
    assert len(texts) > 20
    assert [written(re.sub(rf"\b{word}\b", short, text)) for text in texts] == list(map(written, texts))


@pytest.mark.parametrize("finding", ["marked cardiomegaly", "old rib fractures", "a 6 mm nodule", "chronic scarring"])
@pytest.mark.parametrize("denial", ["No complication (e.g. pneumothorax), ", "No acute abnormality, including "])
def test_a_denial_with_examples_leaves_a_described_finding_standing(denial, finding):
    assert written(denial + finding) == written(f"There is {finding}.") != [NORMAL]


def test_a_denial_of_something_else_never_hides_a_pneumothorax():
    assert [text for text in mixtures() if AIR not in label(text).positive] == []


@pytest.mark.parametrize(
    "sentence",
    ["The heart is not normal.", "The lungs are not clear.", "The lungs aren't entirely clear.", "Lungs abnormal.",
     "The left lung is no longer clear.", "The hila do not appear normal.", "The left hilum is abnormal in shape.",
     "Lungs are not free of infiltrate.", "No lung markings at the left apex.", "The left lung is completely white."],
)  # fmt: skip
def test_what_is_called_other_than_normal_is_never_no_finding(sentence):
    assert NORMAL in label("No effusion. No abnormal opacity.").positive
    assert NORMAL not in label(f"No effusion. {sentence}").positive


@pytest.mark.parametrize(
    "text",
    ["No chest radiograph available.", "No lungs in this image.", "I do not see the chest image.",
     "No opinion on this chest film.", "Describe the chest X-ray. If there is no pneumothorax, say so.",
     "Is there no pneumothorax?", "Lungs: [normal/abnormal]. Heart: [normal/enlarged].", "No {finding} in the chest."],
)  # fmt: skip
def test_prompts_questions_and_unfilled_templates_are_no_reports(text):
    assert is_legible("No chest radiograph available for comparison. A <unk> cm nodule in the left lung.")
    assert label(text) == NO_LABELS


def test_the_fingerprint_names_these_outputs():
    """If this fails, gates calibrated with the old rules are void: raise the fingerprints' numbers, then the digest."""
    texts = [*itertools.chain(*CASES.values()), *mixtures(), *word_salad(500)]
    texts += [text for kind in READINGS.values() for own in kind.values() for text in own]
    digest = hashlib.sha256(repr([(written(text), is_legible(text)) for text in texts]).encode()).hexdigest()[:16]
    assert (RuleLabeler().fingerprint, FINGERPRINT, digest) == ("rules-2", "legibility-1", "e475bc55dd7bc9bb")


def word_salad(count):
    words = " ".join(itertools.chain(*CASES.values())).split(" ")
    rng = random.Random(0)
    return [" ".join(rng.choices(words, k=rng.randrange(25))) for _ in range(count)]


def test_any_text_gets_consistent_labels():
    for positive, uncertain in RuleLabeler()(word_salad(1000)):
        assert positive | uncertain <= set(LABELS)
        assert not positive & uncertain
        assert NO_FINDING not in positive or positive | uncertain <= {NO_FINDING, TUBE}


@pytest.mark.parametrize(
    "unit", ["a", "no ", " ", "\n", "heart is ", "no effusion, ", "findings:", "ly", "\0", "?", "a: no ", "left "]
)
def test_a_long_text_is_read_to_its_end(unit):
    text = unit * (20_000 // len(unit)) + ". Small pneumothorax."
    assert AIR in RuleLabeler().mentions(text).positive
    assert AIR in label(text).positive or not is_legible(text)


def test_long_sentences_stay_out_of_the_cache():
    calls = []
    read = cached_if_short(calls.append)
    for text in ("effusion " * 100, "no mass") * 2:
        read(text)
    assert list(map(len, calls)) == [900, 7, 900]


def is_read_as(text, right):
    labels = label(text)
    if right == "unreadable":
        return labels == NO_LABELS and not is_legible(text)
    if right == "denied":
        return written(text) == [NORMAL]
    return right in labels.positive and NORMAL not in labels.positive


@pytest.mark.parametrize("kind", READINGS)
def test_fifty_texts_of_each_kind(kind):
    texts = [(text, right) for right, own in READINGS[kind].items() for text in own]
    assert len(set(texts)) == 50
    assert {text for text, right in texts if not is_read_as(text, right)} <= {
        "No pneumothorax except at the left apex."
    }


@pytest.mark.parametrize(
    ("text", "right"),
    [
        *((text, "denied") for text in ("Pneumothorax: Absent.", "Pneumothorax: Not present.", "Neg for PTX.")),
        ("Pleural effusion: No evidence.", "denied"),
        ("Pneumothorax: No evidence of pneumothorax.", "denied"),
        ("HISTORY: 34 M. Prior pneumothorax.\nIMPRESSION: Normal chest.", "denied"),
        *((f"{limit} resolution of the right pneumothorax.", AIR) for limit in ("Failure of", "Minimal", "Ongoing")),
        ("Poor clearance of the right consolidation.", "Consolidation"),
        ("No pneumothorax on the right; moderate on the left.", AIR),
        ("Large left pneumothorax not seen on 12/03.", AIR),
        *((text, "unreadable") for text in ("Error: model timed out", "Sorry, no image was provided.", "No idea.")),
        *((text, "unreadable") for text in ("the heart is", "Gran neumotórax izquierdo.", "左侧大量气胸")),
        *((text, "unreadable") for text in ("Normal brain MRI. No mass.", "Lungs clear. Large left pneumoth")),
    ],
)
def test_readings(text, right):
    assert is_read_as(text, right)


@pytest.mark.parametrize(
    "text",
    [
        "No pneumothorax except at the left apex.",
        "No pneumothorax on the right (small on the left).",
        "no pneumothorax on the right moderate on the left .",
        "No pneumothorax on the right, though a sliver remains on the left.",
        "No pneumothorax on the right, unlike the left.",
        "No effusion or pneumothorax on the right; small on the left.",
        "No pneumothorax on the prior film; now large.",
        "Change in pneumothorax: none",
        "Pneumothorax resolved: no",
        "Worsening pneumothorax: no",
        "Has the pneumothorax resolved?",
        "Most of the pneumothorax has resolved.",
        "Resolution of the pneumothorax cannot be confirmed.",
        "History: fall. Left pneumothorax. Impression: no fracture.",
    ],
)
def test_what_is_unclear_is_never_no_finding(text):
    labels = label(text)
    assert AIR in labels.positive | labels.uncertain
    assert NORMAL not in labels.positive


@pytest.mark.parametrize(
    "text",
    [
        "Normal.",
        "Stable exam without acute abnormality.",
        "Free air under the diaphragm.",
        "Lungs clear. Dr. Okonkwo was notified by telephone. Electronically signed: Maria Rossi MD",
        "Heart and lungs unremarkable, with the exception of a calcified granuloma.",
        "Lungs are clear. This report may contain errors due to voice recognition.",
        "Lungs are clear. No prior radiographs were provided for comparison.",
        "Basal opacity. I cannot exclude pneumonia.",
        "Small left pneumothorax. Heart size normal. Bullet overlies L3.",
    ],
)
def test_an_ordinary_report_is_legible(text):
    assert is_legible(text)


def test_agreement_with_people_is_as_documented():
    script = runpy.run_path(str(Path(__file__).resolve().parents[3] / "scripts/measure_labeler.py"))
    tables = map(needs.shared, ("data/iu_reports/cases.csv", "data/report_labels/openi_14.csv"))
    texts, theirs = script["read_coded"](*tables)
    assert script["f1"](script["found"](texts, with_uncertain=False), theirs) >= 0.85
    assert sum(map(is_legible, texts)) >= 0.999 * len(texts)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Scar vs. nodule. Tvs. End", ("scar vs. nodule", "tvs", "end")),
        ("A 1.5 cm mass at T4. 2 tubes.3 lines", ("a 1.5 cm mass at t4", "2 tubes", "3 lines")),
        ("Scar vs; mass at 1;2 views! One • two", ("scar vs", "mass at 1", "2 views", "one", "two")),
        ("Edema? Likely. Mass ? nodule", ("edema?", "likely", "mass ? nodule")),
    ],
)
def test_where_a_sentence_ends(text, expected):
    assert sentences(text) == expected
