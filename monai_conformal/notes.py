"""Notes and promises as codes with fields, and the one table of their texts."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Self, TypedDict

Field = str | int | float

_UNDECIDED = "Nothing is narrowed down and no finding is decided."
_SMALL_GROUP = "The group ({group}) has too few calibration {unit}: {cases}, and {needed} are needed."
_OUTSIDE = "This case is outside the calibration's scope: "
_DRIFT = "Drift alarm: this group's recent cases differ from its calibration cases."
_MISSES = "ruled out in at most {miss_rate} of {unit} with it"
_FALSE_ALARMS = "ruled in for at most {false_alarm_rate} of {unit} without it"
_OF_RULE_INS = "in at least {rate} of its rule-ins on average, if as common as at calibration."
_SIZE = "{structure} {size} {unit}, possibly from {low} to {high}"
_NEW_PATIENT = "Rates are for one {noun} of a new patient, not for repeat imaging, and hold"
_REPEATS = "With repeat imaging they hold per {noun}, approximately."
_WRONG = "{where} are wrong, {meaning}. This holds only for patients like those that the gate was calibrated on."

# Why a case has no decision.
_REASONS = {
    "blank": "The image is blank, or only noise, so the model was not shown it.",
    "unscored": "The model gave no valid scores for this case.",
    "outlier": "This case is unlike those that the model was calibrated on.",
    "maybe_sigmoid": (
        "All scores so far lie between 0 and 1, as after a sigmoid. If they are logits, set scores='logits'."
    ),
    "not_selected": "The image is not for this model: {rule}.",
    "unreadable": "{article} file of this {noun} could not be read.",
    "refused": "{cause}",
    "incomplete": "{cause}",
    "no_scope": "{cause}",
    "beside_damage": "Another file of this study is damaged or conflicts with an image, so this {noun} is not decided.",
    "beside_doubt": "Another image of this study may be for this model, but its {lack}, so this {noun} is not decided.",
    "outside_kind": _OUTSIDE + "its {trait} is {value}, and the calibration saw only {seen}.",
    "outside_age": _OUTSIDE + "the patient's age is not within {ages} years.",
    "outside_extent": _OUTSIDE + "it spans {mm} mm {axis}, not {extents}.",
    "small_group": _SMALL_GROUP,
}
_TEXTS = {code: f"{reason} {_UNDECIDED}" for code, reason in _REASONS.items()} | {
    # What a reader must know about a decision.
    "pooled": f"{_SMALL_GROUP} The pooled thresholds were used. No group guarantee holds.",
    "unknown_group": (
        "Unknown {attributes}: the most cautious thresholds of the groups that this case could belong to were used. "
        "No group guarantee holds."
    ),
    "never_ruled": "{finding} is never ruled {way}: {holder} too few calibration {unit} {side} ({cases}, and {needed} "
    "are needed).",
    "never_predictive": "{finding} is never ruled {way}: the calibration did not show that {value} of such decisions "
    "would be right.",
    "prevalence_suspended": "Drift alarm: {finding} seems more or less common than at calibration. Decisions that "
    "rely on its predictive values are undetermined until the model is recalibrated.",
    "no_possible_mask": "No possible mask is given for {structures}: fewer than {needed} calibration cases of this "
    "group had it.",
    "never_accepted": "No mask of {structures} is accepted without correction: the calibration did not show that "
    "enough accepted masks of this group would be good.",
    "no_spacing": "No size is given: the calibration measures in {unit}, and this case lacks the pixel or voxel "
    "spacing for that.",
    "class_unseen": "The rule-out of {finding} does not cover {classes}: no calibration case of this group had it.",
    "model_unnamed": "The calibration names no model. The promises hold only if it was made from this model's scores.",
    "outlier_untested": "No outlier score was given, so it was not checked whether this case is like the calibration "
    "cases.",
    "in_alarm": f"{_DRIFT} The promised rates may not hold.",
    "suspended": f"{_DRIFT} Nothing is ruled out or narrowed down until the model is recalibrated.",
    # What a reader must know about a study.
    "not_assessed": "Not assessed: {count} other {images} of this study ({rule}).",
    "no_classifier": "No classifier assessed this study, so nothing is ruled in or out.",
    "not_narrowed": "Not narrowed down: anything remains possible",
    "interval": "{estimate}{unit}, possibly from {low} to {high}",
    "no_interval": "Not narrowed down: any value remains possible",
    "size": _SIZE,
    "size_accepted": f"{_SIZE} (mask accepted without correction)",
    "size_unaccepted": f"{_SIZE} (mask needs review)",
    "no_size": "{structure}: any size remains possible",
    "withdrawn": "The earlier report is withdrawn. {cause}",
    "not_proven": "Ruled in means flagged, not proven. It may be a false alarm, so still possible: {classes}.",
    "rule_in_caveat": "Flagged, not proven.",
    "rule_in_rate": "{finding} is ruled in for at most {rate} of {unit} without it.",
    "rule_in_value": f"{{finding}} is present {_OF_RULE_INS}",
    "wider_rule_in_value": f"The wider finding, {{finding}}, is ruled in too. It is present {_OF_RULE_INS}",
    "rule_out_caveat": "Not a proof of absence.",
    "rule_out_rate": "{finding} is ruled out in at most {rate} of {unit} with it.",
    "rule_out_value": "{finding} is absent in at least {rate} of its rule-outs on average, if as common as at "
    "calibration.",
    "findings_withdrawn": "A reviewer withdrew the model's findings. Nothing is ruled in or out by the model.",
    "several_cases": "A finding is ruled in or out only if all {count} {nouns} agree. Each promise is for one {noun}.",
    "frames_unplaced": "A multi-frame file states no position per frame. Its frames were taken as slices, in stored "
    "order.",
    "not_copied": "The image's {value} is not valid DICOM and was not copied, so this report may be filed apart from "
    "it.",
    "no_sizes": "any size remains possible",
    "own_segment": "{structure}: the model's mask.",
    "possible_segment": "{structure}: the possible mask. It contains the model's mask and what may also belong to the "
    "structure.",
    "nothing_marked": "The model marked nothing. That is not a proof of absence.",
    "masks_not_shown": "The masks are not drawn here. They are in the SEG of the earlier report, and still hold.",
    "not_shown": "The {noun} can't be shown.",
    "partly_shown": "The first {shown} of {count} images. All count in the result.",
    # Where a report comes from, and who verified it.
    "preliminary": "Preliminary: written by a computer and not verified by a physician.",
    "provenance": "Model {model} {version} (fingerprint {fingerprint}), calibration {calibration}. Written {time} by "
    "monai-conformal {release}.",
    "replaces": "Replaces the report of {time}.",
    "replaces_verified": "Replaces the report of {time}, whose verification no longer holds.",
    "replaces_and_masks": "Replaces the report of {time}, whose masks (SEG) no longer hold.",
    "replaces_verified_and_masks": "Replaces the report of {time}, whose masks (SEG) and verification no longer hold.",
    "seg_of_report": "These masks were made with the AI report whose SR is {uid}, which says what is promised of them. "
    "They hold only while the model's latest report on this study cites them.",
    "replaced_sr": "The replaced SR is {uid}.",
    "verified": "Report text verified by {name}, {organization}. Only that text is verified: the model's findings are "
    "a computer's, and were not verified.",
    "edited": "The reviewer edited a machine-written draft. No promise of the draft gate covers edited text.",
    "approved": "The reviewer approved a machine-written draft unchanged. It was released by that review, not by the "
    "gate.",
    "written": "The reviewer wrote this text. There was no machine-written draft.",
    "draft_released": "Draft report: machine-written and unverified. It covers only what is assessed here, and no "
    "other image of the study.",
    "draft_withheld": "The draft report is withheld.",
    "draft_provenance": "Drafter {drafter} (fingerprint {fingerprint}), gate {gate}.",
    # Why a draft is withheld.
    "non_diagnostic": "The study is non-diagnostic.",
    "not_one_case": "The study has several {nouns}, and the drafter reads only one.",
    "not_for_drafter": "The drafter does not read this kind of image.",
    "top_class_contradicts": "The model's most likely class contradicts a ruled-in or ruled-out finding.",
    "rejected": "A reviewer rejected it.",
    "drafts_suspended": "Drafts are suspended for this group by a drift alarm, until the model is recalibrated.",
    "drafter_failed": "The drafter failed on this study.",
    "gate_failed": "The gate failed on this draft.",
    "draft_empty": "The draft is empty.",
    "draft_illegible": "The draft can't be read as a whole chest report in English.",
    "draft_contradicts": "The draft contradicts the finding {findings}.",
    "draft_unscored": "The draft has no score: a number that it needs is missing or infinite.",
    "draft_outlier": "The draft is unlike those that the gate was calibrated on: its value of {feature!r} is out of "
    "range.",
    "draft_unreliable": "The draft is not reliable enough to keep wrong drafts within {fdr} of those released.",
    "gate_lacks_group": "The gate has no calibration drafts for this group ({group}).",
    "gate_closed": "The gate releases nothing: {cause}.",
    "gate_closed_for_group": "The gate releases nothing for {group}: {cause}.",
    "gate_closed_for_small_batch": "The gate releases nothing from a batch with fewer than {drafts} eligible drafts "
    "of this group ({group}): {cause}.",
    "gate_outdated": "The gate was calibrated with an earlier version of the report labeler, so it releases nothing. "
    "To renew it, run `monai-conformal gate calibrate` on its draft table again.",
    # The `cause` of a closed gate, and the `meaning` of a wrong draft in its promise.
    "too_few_drafts": "it has {cases} calibration drafts, and at least {needed} are needed",
    "no_threshold": "no threshold could be shown to keep wrong drafts within {fdr}",
    "wrong_as_judged": "as its calibration drafts were judged",
    "wrong_by_function": "meaning that {function} against the reference is below {cutoff:g}",
    "wrong_by_labels": "meaning that they differ from the reference report in {labels}",
    # Promises.
    "stream_fdr": f"With {{confidence}} confidence, at most {{fdr}} of released drafts{_WRONG}",
    "on_average_fdr": f"Averaged over calibrations, at most {{fdr}} of released drafts{_WRONG} About half of single "
    "calibrations exceed that rate a little.",
    "batch_fdr": f"On average, at most {{fdr}} of the drafts released from one batch{_WRONG}",
    "no_promise": "No error rate is promised for this case.",
    "coverage": "The differential holds the true class for at least {coverage} of this group's {unit}.",
    "grade_coverage": "The possible grades hold the true one for at least {coverage} of this group's {unit}.",
    "interval_coverage": "The interval holds the true value for at least {coverage} of this group's {unit}.",
    "missed_voxels": "{structures}: the possible mask misses on average at most {rate} of it, in this group's {unit} "
    "with it. In one case it may miss far more.",
    "size_coverage": "{structures}: the interval holds the true size for at least {rate} of this group's {unit}.",
    "wrongly_accepted": "{structures}: on average at most {rate} of the accepted masks have a Dice below {dice}.",
    "coverage_per_class": "Whichever class is true, the differential holds it for at least {coverage} of this group's "
    "{unit}. A class with too few calibration cases is always in it.",
    "grade_coverage_per_class": "Whichever grade is true, the possible grades hold it for at least {coverage} of this "
    "group's {unit}. A grade with too few calibration cases is always among them.",
    "positive_predictive_value": "{finding}: on average at least {positive_predictive_value} of rule-ins have it, if "
    "it is as common as at calibration.",
    "negative_predictive_value": "{finding}: on average at least {negative_predictive_value} of rule-outs do not have "
    "it, if it is as common as at calibration.",
    "miss_rate": f"{{finding}}: {_MISSES}.",
    "false_alarm_rate": f"{{finding}}: {_FALSE_ALARMS}.",
    "miss_rate_and_false_alarm_rate": f"{{finding}}: {_MISSES}, and {_FALSE_ALARMS}.",
    "calibrated_on": "Calibrated on {cases:,} {unit} of this group.",
    "calibrated_on_each": "The rates hold within each of these groups, calibrated on: {groups}.",
    "not_for_combination": "They are not promised for the combination of these values.",
    "per_image": "Rates are per {noun} and approximate, since images of one patient are not independent.",
    "per_patient": f"{_NEW_PATIENT} on average over calibrations.",
    "per_patient_with_confidence": f"{_NEW_PATIENT} each with {{confidence}} confidence.",
    "with_repeats": f"Rates hold for {{case}} on average over calibrations. {_REPEATS}",
    "with_repeats_and_confidence": f"Rates hold for {{case}}, each with {{confidence}} confidence. {_REPEATS}",
    "condition": (
        "This holds only if new cases are exchangeable with the group's calibration cases: the same kind of patients, "
        "equipment and labelling. It is a rate over many cases, not this patient's risk."
    ),
}


class NoteRecord(TypedDict):
    """A note as JSON. The text is kept, so that a stored report reads the same in a later release."""

    code: str
    fields: dict[str, Field]
    text: str


class Note(str):
    """A sentence for readers, which keeps the code and the fields that it was made from.

    Test `code` to learn what a note says. Its text may change in any release.
    """

    code: str
    fields: dict[str, Field]

    def __new__(cls, code: str, /, **fields: Field) -> Self:
        return cls.stored({"code": code, "fields": fields, "text": _TEXTS[code].format_map(fields)})

    @classmethod
    def stored(cls, record: NoteRecord) -> Self:
        note = str.__new__(cls, record["text"])
        note.code, note.fields = record["code"], record["fields"]
        return note

    @classmethod
    def of(cls, text: str) -> Self:
        """A note as it is, and any other text, such as one from a report of format version 1, as "uncoded"."""
        return text if isinstance(text, cls) else cls.stored({"code": "uncoded", "fields": {}, "text": text})

    def about(self, cases: str) -> Self:
        """The same note for only some of a study's cases, such as "images 1, 3"."""
        fields = self.fields | {"applies_to": cases}
        return self.stored({"code": self.code, "fields": fields, "text": f"{cases.capitalize()}: {self}"})

    def record(self) -> NoteRecord:
        return {"code": self.code, "fields": self.fields, "text": str(self)}

    def __reduce__(self) -> tuple[object, tuple[Mapping[str, object]]]:
        return self.stored, (self.record(),)


def percent(rate: float, complement: bool = False) -> str:
    share = Decimal(repr(rate))
    return f"{((1 - share if complement else share) * 100).normalize():f}%"
