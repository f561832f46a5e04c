"""Sort files into the cases that a model may see, those that are not for it, and those that can't be read."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydicom import Dataset

from monai_conformal.dicom.attributes import read_attributes
from monai_conformal.dicom.codecs import decoding
from monai_conformal.dicom.header import NotDicomError, peek_header, read_header, sop_class, text_of
from monai_conformal.dicom.history import is_fetch_record, study_time
from monai_conformal.dicom.pixels import load_pixels
from monai_conformal.dicom.scope import read_traits
from monai_conformal.dicom.selection import NOUNS, Input, Selection, Skip, shared_attributes
from monai_conformal.dicom.slices import MAX_SLICES, RefusedVolumeError, Slice, frame_count, stack_slices
from monai_conformal.dicom.volumes import real_values
from monai_conformal.errors import InputError

NOT_DICOM = "not DICOM"
COPY = "a copy of another file"
NO_LABEL = "not in the table of labels"
STUDY_KEY = "conformal_study"  # in a MONAI dataset: how its cases were selected, and the files left out

Mapper = Callable[[Callable[[Path], Any], Iterable[Path]], Iterable[Any]]


@dataclass
class Case:
    """What a model scores as one. It keeps no header, so that an archive's cases fit in memory.

    A series or a set of views has its images in `members`, and a `refusal` if they make no case for the model.
    A PNG, JPEG or NIfTI file has no header; `names` are the ids by which a table may mean it.
    """

    files: tuple[Path, ...]
    attributes: dict[str, str]
    series_uid: str
    accession: str
    copies: tuple[Path, ...] = ()
    members: tuple["Case", ...] = ()
    refusal: RefusedVolumeError | None = None
    names: tuple[str, ...] = ()
    # For `first_study`. They are no attributes, so that no table gets them.
    study_time: str = ""
    header_patient_id: str = ""

    @property
    def id(self) -> str:
        return self.attributes["id"]


@dataclass
class FileTally:
    """What became of the files: cases scored, files skipped by reason, and an error for each that can't be used.

    `refused` counts the cases that have an error, and yet a report that gives the reason. `in_doubt` has the
    reasons for which an image was skipped that may be for the model all the same.
    """

    scored: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    unreadable: list[InputError] = field(default_factory=list)
    refused: int = 0
    nouns: tuple[str, str] = NOUNS["image"]
    drafts: Counter[str] = field(default_factory=Counter)  # released and withheld
    resumed: int = 0  # of those scored, by an earlier run
    not_dicom: list[Path] = field(default_factory=list)
    in_doubt: set[str] = field(default_factory=set)

    @property
    def has_result(self) -> bool:
        return bool(self.scored or self.refused)

    def fail(self, error: InputError) -> None:
        """Only the message is kept, since a traceback would hold on to the pixels."""
        self.unreadable.append(InputError(str(error)))

    @property
    def failed_wholly(self) -> bool:
        """Such a run has no result, and leaves an earlier one in place."""
        return bool(self.unreadable) and not self.has_result

    def found_dicom(self, readable: int) -> bool:
        return bool(readable or self.unreadable or set(self.skipped) - {NOT_DICOM})

    def check_found_dicom(self, folder: Path, readable: int) -> None:
        if not self.found_dicom(readable):
            raise InputError(f"{folder}: holds no DICOM file. Give the folder with the images, unpacked.")


def gather_cases(
    files: Iterable[Path],
    selection: Selection,
    wanted: Input,
    attributes: Sequence[str],
    tally: FileTally,
    mapper: Mapper = map,
) -> tuple[list[Case], list[Path]]:
    """The cases, each with its files in the model's order or with a refusal, and the unusable files.

    An image counts once per SOP Instance UID. A file is unusable only if it may hold a further image for the model.
    """
    tally.nouns = NOUNS[wanted.kind]
    images: dict[str, Case] = {}
    clashing: list[Path] = []
    damaged: dict[Path, str] = {}
    for file, found in mapper(partial(_examined, selection, attributes, wanted), files):
        if isinstance(found, InputError):
            tally.fail(found)
            if _may_be_selected(header := peek_header(file), selection, wanted):
                damaged[file] = text_of(header, "SOPInstanceUID")
        elif isinstance(found, Skip):
            if is_fetch_record(file):  # the user did not put it there, and need not hear of it
                continue
            tally.skipped[found.reason] += 1
            tally.not_dicom += [file] if found.reason == NOT_DICOM else []
            tally.in_doubt |= {found.reason} if found.in_doubt else set()
        elif (first := images.setdefault(found.id, found)) is not found:
            clashing += [] if _absorb_copy(first, found, tally, wanted) else [file]
    unusable = clashing + [file for file, uid in damaged.items() if uid not in images]
    if wanted.kind == "image":
        return list(images.values()), unusable
    groups = defaultdict(list)
    for image in images.values():
        groups[image.series_uid if wanted.kind == "volume" else image.attributes["study_uid"]].append(image)
    # A damaged file that no longer tells where it belongs may belong to any case in its folder.
    spoilt = {wanted.case_id(peek_header(file)) or file.parent for file in unusable}
    return [_joined(case_id, members, wanted, spoilt) for case_id, members in groups.items()], unusable


def _examined(
    selection: Selection, attributes: Sequence[str], wanted: Input, file: Path
) -> tuple[Path, Case | Skip | InputError]:
    """The file, with its case, the reason to skip it, or its fault."""
    try:
        header = read_header(file)
    except NotDicomError:
        return file, Skip(NOT_DICOM)
    except InputError as error:
        return file, InputError(str(error))
    if skip := wanted.skip(header, selection):
        return file, skip
    told = read_attributes(header, attributes) | (read_traits([header]) if wanted.kind == "image" else {})
    series, accession = text_of(header, "SeriesInstanceUID"), text_of(header, "AccessionNumber")
    return file, Case(
        (file,), told, series, accession, study_time=study_time(header), header_patient_id=told["patient_id"]
    )


def _may_be_selected(header: Dataset, selection: Selection, wanted: Input) -> bool:
    """A header that breaks off before Rows lacks what the rules read, so only its kind can clear it."""
    if text_of(header, "Rows"):
        skip = wanted.skip(header, selection)
        return not skip or skip.in_doubt
    kind = sop_class(header)
    return kind.type != "SOP Class" or "Storage" not in kind.name or "Image Storage" in kind.name


def _absorb_copy(first: Case, second: Case, tally: FileTally, wanted: Input) -> bool:
    """Let one case stand for two with the same id, unless they are different images. A sound copy wins."""
    one, other = first.files[0], second.files[0]
    ours, theirs = _content(one, wanted), _content(other, wanted)
    alike = first.attributes == second.attributes
    if alike and isinstance(theirs, InputError):
        tally.fail(theirs)
    elif alike and isinstance(ours, InputError):
        tally.fail(ours)
        first.files, other = second.files, one
    elif alike and ours == theirs:
        tally.skipped[COPY] += 1
    else:
        tally.fail(InputError(f"{other}: differs from {one} but has its SOP Instance UID. Give each its own UID."))
        return False
    first.copies += (other,)
    return True


def _content(file: Path, wanted: Input) -> bytes | InputError:
    """A digest of what the model would get from a file."""
    try:
        header = read_header(file)
        digest = hashlib.sha256(repr((wanted.views_of(header), header.Rows, header.Columns)).encode())
        if wanted.kind != "volume":
            digest.update(load_pixels(file).tobytes())
            return digest.digest()
        with decoding(file):
            slices = [Slice(file, header, frame) for frame in range(min(frame_count(header), MAX_SLICES))]
            for one, values in zip(slices, real_values(slices), strict=True):
                position = one.numbers("PlanePositionSequence", "ImagePositionPatient")
                digest.update(repr((wanted.case_id(header), position)).encode() + values.tobytes())
        return digest.digest()
    except InputError as error:
        return error


def _joined(case_id: str, members: Sequence[Case], wanted: Input, spoilt: set[str | Path]) -> Case:
    files = tuple(member.files[0] for member in members)
    case = Case(
        files,
        shared_attributes([member.attributes for member in members], case_id),
        case_id if wanted.kind == "volume" else "",
        members[0].accession,
        copies=tuple(copy for member in members for copy in member.copies),
        members=tuple(members),
        study_time=min(filter(None, (member.study_time for member in members)), default=""),
    )
    case.header_patient_id = case.attributes["patient_id"]
    try:
        if case_id in spoilt or any(file.parent in spoilt for file in files):
            reason = f"A file that may belong to this {NOUNS[wanted.kind][0]} is damaged or conflicts with another."
            raise RefusedVolumeError.of(files[0], reason, "Copy or export it again.")
        headers = {file: peek_header(file) for file in files}
        stack = stack_slices(headers.items(), wanted.min_slices) if wanted.kind == "volume" else None
        case.files = stack.files if stack else _in_order_of_views(headers, wanted)
        case.attributes |= read_traits(list(headers.values()), stack)
    except RefusedVolumeError as error:
        case.refusal = error.with_traceback(None)  # which would hold on to the headers
    return case


def _in_order_of_views(headers: Mapping[Path, Dataset], wanted: Input) -> tuple[Path, ...]:
    files = list(headers)
    fits = {file: wanted.views_of(header) for file, header in headers.items()}
    found = {view.name: [file for file in files if view.name in fits[file]] for view in wanted.views}
    faults = [
        f"{name} is there {len(some)} times" if some else f"{name} is missing"
        for name, some in found.items()
        if len(some) != 1
    ]
    faults += dict.fromkeys(f"one image fits {' and '.join(names)}" for names in fits.values() if len(names) > 1)
    if len({text_of(header, "PatientID") for header in headers.values()}) > 1:
        faults.append("they belong to several patients")
    if faults:
        reason = f"The model needs each of its views once, but {', '.join(faults)}."
        raise RefusedVolumeError.of(files[0], reason, "Give one image of each view.")
    return tuple(some[0] for some in found.values())
