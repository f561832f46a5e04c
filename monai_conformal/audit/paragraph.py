"""A paragraph for a paper's methods, filled in from the policy, with its references."""

from collections.abc import Iterator

from monai_conformal import __version__
from monai_conformal.audit.rates import Record
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.notes import percent
from monai_conformal.tasks.records import ON_AVERAGE

_REFERENCES = {
    "vovk": "Vovk V. Conditional validity of inductive conformal predictors. ACML 2012.",
    "lu": "Lu C, Lemay A, Chang K, Höbel K, Kalpathy-Cramer J. Fair conformal predictors for applications in medical "
    "imaging. AAAI 2022.",
    "lac": "Sadinle M, Lei J, Wasserman L. Least ambiguous set-valued classifiers with bounded error levels. "
    "JASA 2019.",
    "aps": "Romano Y, Sesia M, Candès EJ. Classification with valid and adaptive coverage. NeurIPS 2020.",
    "raps": "Angelopoulos AN, Bates S, Malik J, Jordan MI. Uncertainty sets for image classifiers using conformal "
    "prediction. ICLR 2021.",
    "ordinal": "Lu C, Angelopoulos AN, Pomerantz S. Improving trustworthiness of AI disease severity rating in medical "
    "imaging with ordinal conformal prediction sets. MICCAI 2022.",
    "residual": "Lei J, G'Sell M, Rinaldo A, Tibshirani RJ, Wasserman L. Distribution-free predictive inference for "
    "regression. JASA 2018.",
    "quantile": "Romano Y, Patterson E, Candès EJ. Conformalized quantile regression. NeurIPS 2019.",
    "risk": "Angelopoulos AN, Bates S, Fisch A, Lei L, Schuster T. Conformal risk control. ICLR 2024.",
    "exact": "Clopper CJ, Pearson ES. The use of confidence or fiducial limits illustrated in the case of the "
    "binomial. Biometrika 1934.",
    "delong": "DeLong ER, DeLong DM, Clarke-Pearson DL. Comparing the areas under two or more correlated receiver "
    "operating characteristic curves: a nonparametric approach. Biometrics 1988.",
}
_SETS = {
    "lac": "least ambiguous sets",
    "aps": "adaptive prediction sets",
    "raps": "regularized adaptive prediction sets",
    "ordinal": "intervals of grades",
}
_LIMITS = {
    "miss_rate": "a miss rate of at most {}",
    "false_alarm_rate": "a false-alarm rate of at most {}",
    "npv": "a negative predictive value of at least {} on average",
    "ppv": "a positive predictive value of at least {} on average",
}


class _Citations(dict[str, int]):
    def __call__(self, key: str) -> str:
        return f"[{self.setdefault(key, len(self) + 1)}]"


def methods_text(calibration: Calibration, metrics: Record) -> str:
    """The paragraph, an empty line, and a line for each reference."""
    cite = _Citations()
    parts = (
        _calibrating(calibration, metrics, cite),
        _promises(calibration, metrics, cite),
        _testing(calibration, metrics, cite),
    )
    paragraph = " ".join(sentence for part in parts for sentence in part)
    return "\n".join([paragraph, "", *(f"[{number}] {_REFERENCES[key]}" for key, number in cite.items()), ""])


def _calibrating(calibration: Calibration, metrics: Record, cite: _Citations) -> Iterator[str]:
    policy = calibration.policy
    yield (
        f"The model's outputs were calibrated by split conformal prediction {cite('vovk')}, with monai-conformal "
        f"{__version__}."
    )
    if policy.groups:
        names = [
            one.attribute.replace("_", " ") + (f" ({', '.join(one.bands)})" * bool(one.bins)) for one in policy.groups
        ]
        apart = [name for name, one in zip(names, policy.groups, strict=True) if one.attribute != policy.first_study]
        is_each = policy.combine_groups == "each" and len(apart) > 1
        each = "combination" if len(names) > 1 and not is_each else "value"
        within = ", within first and within repeat studies" * (is_each and apart != names)
        by = _joined(apart if is_each else names)
        yield f"Thresholds were set separately for each {each} of {by}{within} {cite('lu')}."
        if is_each:
            yield "A case took the most cautious thresholds of its values."
        yield (
            "A group with too few cases got "
            f"{'no decision' if policy.small_groups == 'abstain' else 'the pooled thresholds'}."
        )
    if calibration.unit == "images":
        yield "All images were used, so the rates are per image and approximate."
    elif calibration.covers_repeats:
        yield (
            "First studies were calibrated on one image per patient, and repeat studies on all their images."
            if policy.first_study
            else "Each threshold was the more cautious of two: from one image per patient, and from all images."
        )
    if policy.needs_tuning:
        yield (
            f"Parameters were tuned on {percent(policy.tuning_share)} of the patients, who were not used to set "
            f"thresholds."
        )
    if policy.outlier_rate:
        yield f"Cases were left undecided if an outlier test flagged them, at a rate of {percent(policy.outlier_rate)}."


def _promises(calibration: Calibration, metrics: Record, cite: _Citations) -> Iterator[str]:
    policy, task, keys = calibration.policy, calibration.task, metrics["policy"]
    covered, note_codes = percent(policy.alpha, complement=True), [one.note_code for one in task.promises(None)]
    if task.structures and task.has_label:
        yield (
            f"For each structure, conformal risk control {cite('risk')} gave a mask that misses on average at most "
            f"{percent(policy.alpha)} of its voxels. Its size got a {covered} interval, from residuals on a "
            f"logarithmic scale {cite('residual')}."
        )
        if accept := keys["accept"]:
            yield (
                f"Masks were accepted without correction so that on average at most {percent(accept['fdr'])} of those "
                f"accepted have a Dice below {accept['dice']:g}."
            )
    elif "interval_coverage" in note_codes:
        kind = "quantile" if "lower" in task.classes else "residual"
        basis = {"pred": "absolute residuals", "sigma": "residuals divided by the predicted σ"}.get(
            task.classes[-1], "predicted quantiles"
        )
        yield f"Prediction intervals with {covered} coverage were made from {basis} {cite(kind)}."
    elif any("coverage" in note_code for note_code in note_codes):
        kind = (
            "ordinal"
            if keys["task"] == "ordinal"
            else {"naive": "lac", "gaps": "aps"}.get(keys["method"], keys["method"])
        )
        yield (
            f"The prediction sets were {_SETS[kind]} {cite(kind)} with {covered} "
            f"coverage{' of each class' * keys['per_class']}."
        )
    titles: dict[str, list[str]] = {}
    for name, finding in task.findings.items():
        limits = [words.format(percent(rate)) for key, words in _LIMITS.items() if (rate := getattr(finding, key))]
        titles.setdefault(_joined(limits), []).append(task.finding_title(name))
    for limit, names in titles.items():
        yield (
            f"{_joined(names)} {'were each' if len(names) > 1 else 'was'} ruled in, ruled out or left undetermined, "
            f"with the aim of {limit}."
        )
    if policy.confidence:
        which = " that is not an average" * any(one.loss.name in ON_AVERAGE for one in task.promises(None))
        yield f"Each rate{which} was required to hold with {percent(policy.confidence)} confidence."


def label_sentences(metrics: Record) -> Iterator[str]:
    """Who assigned the labels, and how many are unknown."""
    labels, rows = metrics["labels"], metrics["rows"]
    if count := labels["by_program"]:
        which = "The reference labels" + f" of {count:,} of the {rows:,} images" * (count < rows)
        named = f" ({_joined(labels['programs'])})" if labels["programs"] else ""
        yield (
            f"{which} were assigned by a program{named}, so the rates are against its labels and not against a "
            "person's reading."
        )
    unknown = [f"{metrics['findings'][name]} for {count:,}" for name, count in labels["unknown_by_finding"].items()]
    if unknown := [f"the class for {labels['unknown']:,}"] * bool(labels["unknown"]) + unknown:
        yield (
            f"Among the {rows:,} images, some labels were unknown: {_joined(unknown)}. Those images count in no rate "
            "that needs that label."
        )


def _testing(calibration: Calibration, metrics: Record, cite: _Citations) -> Iterator[str]:
    cohort = f"{metrics['rows']:,} images"
    if metrics["knows_patients"]:
        cohort = f"{metrics['patients']:,} patients ({cohort})"
    yield from label_sentences(metrics)
    if metrics["calibration"]:
        yield f"The calibration was tested on {cohort}."
    elif not metrics["knows_patients"]:
        yield (
            f"The procedure was tested on {cohort} by {metrics['folds']}-fold cross-validation by image. Patients were "
            "not identified, so one patient's images may lie in several folds."
        )
    else:
        yield (
            f"The procedure was tested on {cohort} by {metrics['folds']}-fold cross-validation by patient, so that "
            "each patient was tested once."
        )
    has_repeats, counted = metrics["rows"] > metrics["patients"], metrics["cohort"][-1]["counted"]
    if metrics["unit"] == "patients":
        if counted < metrics["patients"]:
            yield f"Rates per patient are for one image of each of the {counted:,} whose first study was among them."
        elif has_repeats:
            yield "Rates are for one image of each patient."
        if calibration.policy.first_study:
            yield "In the groups of repeat studies, they are per image."
    yield from _intervals(metrics, cite)


def _intervals(metrics: Record, cite: _Citations) -> Iterator[str]:
    yield f"Proportions have exact 95% intervals {cite('exact')}."
    if metrics["rows"] > metrics["patients"] or not metrics["knows_patients"]:
        yield "The intervals of rates per image treat a patient's images as independent, and so may be too narrow."
    if metrics["structures"]:
        yield "Means of shares have intervals from a beta distribution that is matched to their spread."
    if metrics["cohort"][-1]["model"]:
        yield f"The interval of an area under the ROC curve uses DeLong's variance {cite('delong')} on the logit scale."


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
