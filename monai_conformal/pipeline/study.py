"""From a study's files to its report: the one path for the `report` command and the node."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from monai_conformal.calibration.calibration import Calibration, as_calibration
from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.decision import Decision, decide
from monai_conformal.calibration.masks import decide_maps
from monai_conformal.dicom.attributes import is_header_attribute
from monai_conformal.dicom.cases import Case
from monai_conformal.dicom.history import without_first_study
from monai_conformal.dicom.scope import InputRules
from monai_conformal.dicom.selection import Selection
from monai_conformal.errors import InputError, listed
from monai_conformal.fingerprints import same_model
from monai_conformal.models.bundle import find_bundle, read_metadata
from monai_conformal.models.model import Model
from monai_conformal.models.preprocessing import PICTURES_ONLY, for_pictures
from monai_conformal.models.scoring import score_cases
from monai_conformal.notes import Note
from monai_conformal.reports.report import ModelInfo, ReportRecord
from monai_conformal.reports.study import AssembledStudy, assemble_study
from monai_conformal.tables.groups import as_columns
from monai_conformal.tables.names import comparable, same_names
from monai_conformal.tasks.records import Arrays


@dataclass(frozen=True)
class Evidence:
    """What a case was decided on. The logits are in the model's order, and NaN if it was kept from the model.

    A segmentation has its row of evidence in their place.
    """

    logits: torch.Tensor
    attributes: dict[str, str]
    outlier_score: float | None = None


@dataclass
class StudyOutcome(AssembledStudy):
    evidence: tuple[Evidence, ...] = ()  # for each of the report's images


def open_model(
    bundle: str | Path,
    calibration: Calibration | str | Path | None = None,
    device: str | None = None,
    select: Selection | None = None,
) -> tuple[Model, Calibration]:
    """A model and a calibration that belong together; by default the bundle's own. `select` narrows its selection."""
    fitted = calibration_for(bundle, calibration)
    check_names_model(fitted, bundle)
    columns = fitted.columns or fitted.classes
    model = Model(bundle, device, fitted.policy, columns)
    model.selection = model.selection.narrowed(select)
    if same_model(fitted.model, for_pictures(model.fingerprint)):
        raise InputError(f"Calibration {fitted.id}: {PICTURES_ONLY}")
    try:
        fitted.check_model(model.fingerprint)
    except InputError as error:
        same = " Give infer and calibrate the same policy." if model.changes or fitted.policy.model else ""
        raise InputError(f"{error}{same}") from None
    if set(map(comparable, model.classes)) not in (set(map(comparable, names)) for names in (columns, fitted.classes)):
        raise InputError(
            f"The calibration is for the classes {listed(fitted.classes)}, but {bundle} gives "
            f"{listed(model.classes)}. Calibrate on this model's scores."
        )
    if model.has_masks:
        check_structures(fitted, model, bundle)
    if foreign := [name for name in without_first_study(fitted.policy.attributes) if not is_header_attribute(name)]:
        raise InputError(
            f"The calibration groups by {listed(map(repr, foreign))}, which no DICOM header holds. Calibrate by sex, "
            "age, ethnicity, view, first_study, or a DICOM keyword or tag; or use predict on a table with that "
            "column."
        )
    if lack := input_rules(model).lacking_scope(fitted):
        raise InputError(lack)
    return model, fitted


def calibration_for(bundle: str | Path, given: Calibration | str | Path | None) -> Calibration:
    """The calibration that was given, or else the bundle's own."""
    root = find_bundle(bundle)
    if given:
        return as_calibration(given)
    if (own := read_metadata(root).conformal.calibration) and (root / own).exists():
        return as_calibration(root / own)
    guide = f" {root / 'docs/README.md'} describes the steps." if own and (root / "docs/README.md").is_file() else ""
    raise InputError(
        f"The bundle {bundle} has no calibration yet. Make one with `infer` and `calibrate`, and give it with "
        f"--calibration, or as `calibration` in the node file.{guide}"
    )


def check_structures(calibration: Calibration, model: Model, bundle: str | Path) -> None:
    if not same_names(model.classes, calibration.classes):
        raise InputError(
            f"The calibration has the structures {listed(calibration.classes)}, but {bundle} gives "
            f"{listed(model.classes)}. List them in that order under classes in the policy, then score and calibrate "
            "again."
        )


def check_names_model(calibration: Calibration, bundle: str | Path) -> None:
    if not calibration.model:
        raise InputError(
            f"The calibration {calibration.id} names no model, so there is no way to check that it fits {bundle}. "
            f"Make one that does: `monai-conformal infer FOLDER --bundle {bundle} --labels LABELS --policy POLICY "
            "--out scores.csv`, then `monai-conformal calibrate scores.csv --policy POLICY --out calibration.json`."
        )


def input_rules(model: Model) -> InputRules:
    return InputRules(selection=model.selection, input=model.input, evens_polarity=model.evens_polarity)


def model_info(model: Model, calibration: Calibration) -> ModelInfo:
    return replace(model.info, notice=model.settings.notice_with(calibration))


def report_study(
    model: Model,
    calibration: Calibration,
    files: Iterable[Path],
    replaces: ReportRecord | None = None,
    revise: Callable[[Decision], Decision] | None = None,
    incomplete: str = "",
    first_study: bool | None = None,
) -> StudyOutcome:
    """Score the files of one study, and assemble its report. `revise` may change each decision.

    `first_study` is whether it is its patient's first, or None if that is unknown.
    """
    scored: dict[str, Evidence] = {}

    def decision_of(case: Case, attributes: dict[str, str]) -> Decision | Note | InputError:
        [output] = score_cases(model, [case.files])
        if isinstance(output, InputError):
            return output
        if output.is_blank:
            return Note("blank")
        columns, ids = as_columns([attributes]), [case.id]
        if output.maps is not None:
            decisions = decide_maps(calibration, [output.maps], attributes=columns, ids=ids, model=model.fingerprint)
            scored[case.id] = Evidence(torch.from_numpy(output.maps.evidence), attributes)
        else:
            scored[case.id] = Evidence(output.logits, attributes, output.outlier_score)
            cases = ScoredCases(
                calibration.task.array_evidence(Arrays(output.logits[None], None, model.classes)),
                attributes=columns,
                ids=ids,
                model=model.fingerprint,
                outlier_scores=torch.tensor([output.outlier_score], dtype=torch.float64) if model.outliers else None,
            )
            decisions = decide(calibration, cases)
        [decision] = decisions
        return revise(decision) if revise else decision

    info = model_info(model, calibration)
    rules = input_rules(model)
    study = assemble_study(files, rules, calibration, info, decision_of, replaces, incomplete, first_study)
    nans = torch.full((calibration.task.width if model.has_masks else len(model.classes),), torch.nan)
    evidence = (scored.get(case_id) or Evidence(nans, attributes) for case_id, attributes in study.attributes.items())
    return StudyOutcome(**vars(study), evidence=tuple(evidence))
