"""The projection of a radiograph, from every place where a header tells it."""

import re

from pydicom import Dataset

from monai_conformal.dicom.values import text_of

_FRONTAL = ("PA", "AP", "FRONTAL")
_WORDS = {
    "PA": r"PA|P A|POSTERO ?ANTERIOR|POSTERIOR ANTERIOR",
    "AP": r"AP|A P|ANTERO ?POSTERIOR|ANTERIOR POSTERIOR",
    "FRONTAL": r"FRONTAL",
    "LATERAL": r"LAT|LATL|[LR]LAT|LAT[EÉ]RAL[E]?|LL|RL|SEITL|SEITLICH|PROFIL|PERFIL",
    "OBLIQUE": r"OBL|OBLIQUE|[LR][AP]O",
}
# SNOMED CT codes of DICOM's CID 4010 and their older SRT forms, for meanings that are not in English.
_CODES = {
    "PA": ("272479007", "R-10214"),
    "AP": ("399348003", "R-10206"),
    "FRONTAL": ("399033003", "R-10202"),
    "LATERAL": ("399067008", "R-102CD", "399173006", "R-10236", "399198007", "R-10232"),
    "CC": ("399162004", "R-10242"),
    "MLO": ("399368009", "R-10226"),
}


def read_view(header: Dataset) -> str:
    """ViewPosition, or else what the view code, the series description or the orientation tell; "" if none does.

    Devices leave a default of PA or AP in ViewPosition, so any sign of another projection overrules those.
    """
    position = text_of(header, "ViewPosition").upper().replace("\\", "/")  # so that no rule matches half of it
    stated = [view for view in (position, _coded_view(header)) if view]
    if text_of(header, "Modality") == "MG":  # its orientations and words mean other things
        return " ".join([*stated[:1], *_modifiers(header)])
    if position and _named_view(position) in _FRONTAL:
        stated[0] = _named_view(position)
    signs = [*stated, _named_view(text_of(header, "SeriesDescription")), _oriented_view(header)]
    views = [view for view in signs if view]
    return next((view for view in views if view not in _FRONTAL), next(iter(views), ""))


def _named_view(text: str) -> str:
    """The view that a text names. "PA and lateral" names an examination, and tells nothing of one image."""
    words = " ".join(re.findall(r"[^\W\d_]+", text.upper()))
    named = [view for view, pattern in _WORDS.items() if re.search(rf"\b({pattern})\b", words)]
    if "OBLIQUE" in named:
        return "OBLIQUE"
    if "LATERAL" in named and len(named) > 1:
        return ""
    return "FRONTAL" if {"PA", "AP"} <= set(named) else next(iter(named), "")


def _coded_view(header: Dataset) -> str:
    meaning = text_of(header, "ViewCodeSequence")
    if not meaning or header["ViewCodeSequence"].VR != "SQ":
        return ""
    code = text_of(header.ViewCodeSequence[0], "CodeValue")
    return next((view for view, codes in _CODES.items() if code in codes), _named_view(meaning) or meaning.upper())


def _modifiers(header: Dataset) -> list[str]:
    """A spot or magnified view must not pass for the standard one."""
    if not text_of(header, "ViewCodeSequence") or header["ViewCodeSequence"].VR != "SQ":
        return []
    return text_of(header.ViewCodeSequence[0], "ViewModifierCodeSequence").upper().replace("\\", " ").split()


def _oriented_view(header: Dataset) -> str:
    """One axis from front to back and one from head to foot. L\\F proves nothing: it is a common default."""
    axes = {direction[:1] for direction in text_of(header, "PatientOrientation").upper().split("\\")}
    return "LATERAL" if axes & {"A", "P"} and axes & {"H", "F"} else ""
