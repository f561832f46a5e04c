"""Which images a model may see, and what one case is: an image, a volume or a set of views."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PrivateAttr, model_validator
from pydicom import Dataset, uid

from monai_conformal.dicom.attributes import read_attribute, stated_body_part
from monai_conformal.dicom.header import is_ours, sop_class, text_of
from monai_conformal.settings import OneOrMore, Settings

NOT_AN_IMAGE = "not an image"
OUR_OWN = "written by monai-conformal"

# These hold pixels, but no picture of a patient.
_MAPS = (uid.RTDoseStorage, uid.SegmentationStorage, uid.ParametricMapStorage, uid.MRSpectroscopyStorage)
_DOCUMENT_TYPE = re.compile(r"SCREEN SAVE|(?<!LOW)(?<!LOW[ _])DOSE")
_ATTRIBUTE_OF_RULE = {"modality": "Modality", "presentation_intent": "PresentationIntentType"}

_Text = Annotated[str, Field(min_length=1)]
_Values = Annotated[tuple[_Text, ...], Field(min_length=1), OneOrMore]

Kind = Literal["image", "volume", "views"]

NOUNS: dict[Kind, tuple[str, str]] = {
    "image": ("image", "images"),
    "volume": ("series", "series"),
    "views": ("study", "studies"),
}
_IDS: dict[Kind, str] = {"image": "SOPInstanceUID", "volume": "SeriesInstanceUID", "views": "StudyInstanceUID"}


class Skip(NamedTuple):
    """Why a model may not see an image. It is `in_doubt` if the image only lacks what a rule reads."""

    reason: str
    in_doubt: bool = False


def surest(skips: Iterable[Skip]) -> Skip | None:
    """A rule that an image is known to fail comes before one that it says nothing about."""
    return min(skips, key=lambda skip: skip.in_doubt, default=None)


class Selection(Settings):
    """An image must pass every rule given. One that lacks what a rule reads fails it, unless `allow_missing` names it.

    Values are compared without regard to letter case, spaces and underscores; numbers as numbers.
    """

    modality: _Values | None = None
    body_part: _Values | None = None
    view: _Values | None = None
    laterality: _Values | None = None
    presentation_intent: _Values | None = None
    min_age: Annotated[float, Field(ge=0)] | None = None
    attributes: dict[str, _Values] = {}  # noqa: RUF012
    allow_missing: Annotated[tuple[_Text, ...], OneOrMore] = ()
    _further: tuple["Selection", ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.attributes:
            read_attribute(Dataset(), name)
        rules = [name for name, _ in self._value_rules()] + ["min_age"] * (self.min_age is not None)
        for name in self.allow_missing:
            if name not in rules:
                raise ValueError(f"allow_missing names {name!r}, which is not among the rules: {', '.join(rules)}")
        return self

    def narrowed(self, other: "Selection | None") -> Self:
        """The selection of the images that pass both."""
        both = self.model_copy()
        both._further += (other,) if other else ()
        return both

    @property
    def names_a_kind(self) -> bool:
        """Whether a rule says what the images show. A view, a side or an age alone lets any body part through."""
        return any(rules.modality or rules.body_part or rules.attributes for rules in (self, *self._further))

    def reads(self, *keywords: str) -> bool:
        """Whether there is a rule on one of these attributes."""
        named = {name.strip().casefold() for rules in (self, *self._further) for name in rules.attributes}
        return not named.isdisjoint(map(str.casefold, keywords))

    def reason_to_skip(self, header: Dataset) -> str | None:
        """Why the model may not see this object, or None. A reason quotes the rule, never the header."""
        skip = self.skip(header)
        return skip.reason if skip else None

    def skip(self, header: Dataset) -> Skip | None:
        if not text_of(header, "Rows") or sop_class(header) in _MAPS:
            return Skip(NOT_AN_IMAGE)
        if is_ours(header):
            return Skip(OUR_OWN)
        skip = surest(skip for rules in (self, *self._further) for skip in rules._skips(header))
        return Skip(skip.reason) if skip and is_document(header) else skip

    def _skips(self, header: Dataset) -> Iterator[Skip]:
        for name, allowed in self._value_rules():
            value = self._value(header, name)
            label = name if name in self.attributes else name.replace("_", " ")
            if not value and name not in self.allow_missing:
                yield Skip(f"{label} is missing", in_doubt=True)
            if value and not _matches(value, allowed):
                yield Skip(f"{label} is not {' or '.join(allowed)}")
        if self.min_age is None:
            return
        if age := read_attribute(header, "age"):
            yield from [Skip(f"age is under {self.min_age:g}")] if float(age) < self.min_age else []
        elif "min_age" not in self.allow_missing:
            yield Skip("age is missing", in_doubt=True)

    def _value_rules(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name in ("modality", "body_part", "view", "laterality", "presentation_intent"):
            if allowed := getattr(self, name):
                yield name, allowed
        yield from self.attributes.items()

    def _value(self, header: Dataset, name: str) -> str:
        if name == "body_part":
            return stated_body_part(header) or self._described_body_part(header)
        if name == "laterality":  # two that disagree pass no rule
            return "/".join({text_of(header, key).upper() for key in ("ImageLaterality", "Laterality")} - {""})
        if name == "presentation_intent" and (intent := sop_class(header).name.partition(" - For ")[2]):
            return text_of(header, "PresentationIntentType") or f"For {intent}"
        return read_attribute(header, _ATTRIBUTE_OF_RULE.get(name, name))

    def _described_body_part(self, header: Dataset) -> str:
        """Only the series' description counts: a study may cover several parts."""
        words = re.findall(r"[^\W\d_]+", text_of(header, "SeriesDescription"))
        return next((word for word in words if _matches(word, self.body_part or ())), "")


def is_document(header: Dataset) -> bool:
    """A dose sheet or a scanned form, which lacks a view and a body part because it shows no patient."""
    kinds = text_of(header, "ImageType").upper()
    return bool(_DOCUMENT_TYPE.search(kinds)) or text_of(header, "ConversionType").upper() == "SD"


def _matches(value: str, allowed: tuple[str, ...]) -> bool:
    """Whether the value, or one of several that it holds, is allowed."""
    return not {*map(_comparable, [value, *value.split("\\")])}.isdisjoint(map(_comparable, allowed))


def _comparable(value: str) -> str | float:
    return float(value) if re.fullmatch(r"[+-]?\d+(\.\d*)?", value) else re.sub(r"[\s_]", "", value).casefold()


class ViewSelection(Selection):
    """A name, and the rules by which an image is that view."""

    name: Annotated[str, Field(min_length=1)]


class Input(Settings):
    """The `conformal.input` key of a bundle's metadata. A kind alone may be given as text."""

    kind: Kind = "image"
    min_slices: Annotated[int, Field(ge=2)] = 2
    views: tuple[ViewSelection, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_keys_fit_kind(self) -> Self:
        if bool(self.views) != (self.kind == "views"):
            raise ValueError("a list of views and the kind 'views' go together. Give both or neither")
        if self.min_slices > 2 and self.kind != "volume":
            raise ValueError("min_slices is for the kind 'volume'. Give that kind, or leave the key out")
        if len({view.name for view in self.views}) < len(self.views):
            raise ValueError("two views have one name. Give each its own")
        return self

    def case_id(self, header: Dataset) -> str:
        return text_of(header, _IDS[self.kind])

    def views_of(self, header: Dataset) -> list[str]:
        return [view.name for view in self.views if view.reason_to_skip(header) is None]

    def skip(self, header: Dataset, selection: Selection) -> Skip | None:
        """Why an image is no part of a case for a model with this selection, or None."""
        return surest(filter(None, (selection.skip(header), self._own_skip(header))))

    def _own_skip(self, header: Dataset) -> Skip | None:
        if self.kind == "views" and all(skips := [view.skip(header) for view in self.views]):
            doubt = next((skip for skip in skips if skip and skip.in_doubt), None)
            return doubt or Skip(f"none of the views {', '.join(view.name for view in self.views)}")
        if self.kind != "volume":
            return None
        if "LOCALIZER" in (image_type := text_of(header, "ImageType").upper()):
            return Skip("a localizer")
        if {"TOMO", "GATED TOMO"} & set(image_type.split("\\")[2:3]):
            return Skip("the projections of a SPECT")
        is_capture = sop_class(header).name == "Secondary Capture Image Storage"
        is_single = text_of(header, "NumberOfFrames") in ("", "1")
        if is_capture and is_single and not text_of(header, "ImagePositionPatient"):
            return Skip("a screen capture")
        return None


def shared_attributes(members: Sequence[dict[str, str]], case_id: str) -> dict[str, str]:
    """A case's attributes. One in which its images differ is unknown."""
    first = members[0]
    return {name: first[name] if all(one[name] == first[name] for one in members) else "" for name in first} | {
        "id": case_id
    }
