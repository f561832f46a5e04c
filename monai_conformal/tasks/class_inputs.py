"""A classifier's scores and labels, from a table or from arrays, checked and put in the order of the classes."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_conformal.errors import InputError, by_position, listed
from monai_conformal.stats.sets import LOG_ZERO
from monai_conformal.tables.groups import Columns, are_numbers, as_list, distinct
from monai_conformal.tables.names import NO, YES, as_text, comparable, number_of, same_names
from monai_conformal.tables.table import Table
from monai_conformal.tasks.base import as_tensor, rows_named
from monai_conformal.tasks.class_policy import MAX_CLASSES, ClassPolicy
from monai_conformal.tasks.logit_guard import LogitGuard
from monai_conformal.tasks.records import Arrays, Where

_TELLING_ROWS = 5  # fewer logits might look like probabilities by chance
_AS_PROBABILITIES = (
    "Pass them as `probabilities`, or in a table name their columns prob_<class>. If the calibration was made from "
    "them as logits, "
    "calibrate again."
)
_SCORE = re.compile(r"(logit|prob)[_\s]\s*(.*)", re.IGNORECASE | re.DOTALL)
_GAP = re.compile(r"#(N/A|NV|.+[!?])|Err:\d+|n/?a|nan|null|unknown|missing|[?.-]+", re.IGNORECASE)


class ClassScores(NamedTuple):
    """Logits in the order of `classes`. `columns` names the scores as they were given."""

    classes: tuple[str, ...]
    columns: tuple[str, ...]
    logits: Tensor


def labelled_table(
    table: Table, labels: Sequence[str], policy: ClassPolicy, classes: Sequence[str] | None
) -> ClassScores:
    names = _as_labelled(_score_columns(table)[1], labels)
    return table_scores(table, classes or task_classes(names, policy, labels), policy)._replace(columns=tuple(names))


def table_scores(table: Table, classes: Sequence[str], policy: ClassPolicy) -> ClassScores:
    are_probabilities, columns = _score_columns(table)
    values = torch.stack([torch.from_numpy(table.numbers(column)) for column in columns.values()], dim=1)
    logits = as_logits(values, are_probabilities, list(columns), classes, policy, table.where)
    return ClassScores(tuple(classes), tuple(columns), logits)


def named_arrays(given: Arrays, policy: ClassPolicy, labels: Sequence[str]) -> ClassScores:
    values, classes = _named_scores(*given[:3])
    names = _column_names(values, classes, policy.class_names, policy)
    order = _two_classes(classes, policy) or task_classes(names, policy, labels)
    return ClassScores(order, tuple(names), as_logits(values, given.logits is None, names, order, policy, by_position))


def is_mask(columns: Columns, classes: Sequence[str]) -> bool:
    """Whether `label_<class>` columns hold 0 or 1 for every class, and so make up a whole label."""
    names = sorted(comparable(name).removeprefix("label_") for name in columns)
    return names == sorted(map(comparable, classes)) and all(np.isin(cells, (0, 1)).all() for cells in columns.values())


def labelled_arrays(given: Arrays, labels: Any, policy: ClassPolicy) -> tuple[ClassScores, Tensor]:
    values, classes = _named_scores(*given[:3])
    by_number = classes is not None and not any(isinstance(name, str) for name in classes)
    texts = _label_texts(labels, len(values), by_number and values.shape[1] > 1)
    order, names, _ = scores = named_arrays(given, policy, texts or ())
    if texts is not None:
        return scores, labels_by_name(texts, names, order, policy, by_position)
    marks = as_tensor(labels, "labels").cpu()
    if len(headings := _headings(labels, "label")) > 1:
        marks = marks[:, _places(headings, names, "labels")]
    elif not _in_order(names, order) and any(_headings(each, "logit|prob") for each in given[:2]):
        raise InputError(
            "The scores' columns are in another order than the policy's classes, so a label's number could mean "
            "either. Give the labels as names."
        )
    return scores, _labels_by_position(marks, names, order, policy)


def array_scores(
    given: Arrays, classes: Sequence[str], unnamed: Callable[[], Sequence[str]], policy: ClassPolicy
) -> Tensor:
    """Logits in the order of `classes`. `unnamed` gives the order of scores that come without names."""
    values, named = _named_scores(*given[:3])
    names = _column_names(values, named, unnamed() if named is None else (), policy)
    return as_logits(values, given.logits is None, names, classes, policy, by_position)


def task_classes(names: Sequence[str], policy: ClassPolicy, labels: Iterable[str] = ()) -> tuple[str, ...]:
    """The classes to calibrate, given the names of the score columns. A single column implies a second class."""
    if policy.classes and not policy.implies_a_class:
        return policy.class_names
    names = policy.class_names or names
    if len(names) > 1 or policy.task == "multilabel":
        return tuple(names)
    others = {comparable(label): label for label in sorted(set(labels))}
    scored = comparable(names[0])
    # Beside 1 and 0, a third label such as -1 is a gap in the data, and NA or a spreadsheet's error always is.
    is_spelled = not (YES if scored in NO else NO).isdisjoint(others)
    known = {scored, "", *_words_for_yes(scored, others), *NO}
    named = [label for key, label in others.items() if key not in known]
    if others.keys() - {""} == {"1", "2"} and scored not in others:
        raise InputError(
            f"The labels are 1 and 2, and either could mean {names[0]}. Write 1 for {names[0]} and 0 for the other "
            "class, or give the classes' names."
        )
    is_class = len(named) == 1 and not is_spelled and not _GAP.fullmatch(named[0])
    return (named[0] if is_class else f"no_{names[0]}"), names[0]


def _words_for_yes(scored: str, labels: Container[str]) -> frozenset[str]:
    """Where the labels number their classes, as 1 and 2 beside prob_2, 1 is a name. All are in comparable form."""
    is_numbered = scored in labels and scored not in ("0", "1") and number_of(scored, False) is not None
    return YES - {"1"} if is_numbered else YES


def as_logits(
    scores: Tensor,
    are_probabilities: bool,
    names: Sequence[str],
    classes: Sequence[str],
    policy: ClassPolicy,
    where: Where,
) -> Tensor:
    """Scores in columns called `names`, as logits in the order of `classes`."""
    independent = policy.task == "multilabel" or len(names) == 1
    _check_names(tuple(names))
    if are_probabilities:
        _check_probabilities(scores, independent, where)
        scores = scores.double()
        logits = scores.logit().clamp(LOG_ZERO, -LOG_ZERO) if independent else scores.log()
        scores = logits.where(scores.isfinite(), torch.nan)
    elif len(scores) >= _TELLING_ROWS:
        LogitGuard("The scores", _AS_PROBABILITIES).check(scores[:100])
    if tuple(names) == tuple(classes):
        return scores
    keys, wanted = [comparable(name) for name in names], [comparable(name) for name in classes]
    if len(keys) == 1 and len(wanted) == 2 and keys[0] in wanted and policy.task != "multilabel":
        scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
        keys.insert(0, wanted[1 - wanted.index(keys[0])])
    if sorted(keys) != sorted(wanted):
        raise InputError(
            f"The scores are for {listed(names, 20)}, but the classes are {listed(classes, 20)}. "
            "Give scores for exactly those classes."
        )
    return scores if keys == wanted else scores[:, [keys.index(key) for key in wanted]]


@lru_cache(maxsize=16)
def _check_names(names: tuple[str, ...]) -> None:
    keys = [comparable(name) for name in names]
    if len(keys) > MAX_CLASSES:
        raise InputError(
            f"There are {len(keys):,} classes, and the limit is {MAX_CLASSES:,}. Check that each row is a case and "
            f"each column a class."
        )
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise InputError(f"There are two scores for class {listed(twice)}. Keep one.")
    if not all(0 < len(key) <= 200 for key in keys):
        raise InputError("A class has no name, or one of over 200 characters. Rename it.")


def _check_probabilities(scores: Tensor, independent: bool, where: Where) -> None:
    finite = scores.isfinite().all(dim=1)
    if (outside := ((scores < 0) | (scores > 1)).any(dim=1) & finite).any():
        raise InputError(
            f"{rows_named(outside, where)}: a probability is outside 0 to 1. If the scores are logits, give them as "
            f"`logits` or in columns named logit_<class>. Divide percentages by 100."
        )
    slack = 0.01 + 0.0005 * scores.shape[1]  # half precision, and rounding to three places
    if not independent and (off := ((scores.double().sum(dim=1) - 1).abs() > slack) & finite).any():
        raise InputError(
            f"{rows_named(off, where)}: the probabilities don't sum to 1. If each class has a sigmoid of its own, "
            "set `task: multilabel` in the policy."
        )


def label_parts(label: str, classes: Container[str]) -> list[str]:
    """The labels of a multi-label case. Public sets write none as "No Finding". `classes` are in comparable form."""
    if comparable(label).replace("_", "") == "nofinding" and comparable(label) not in classes:
        return []
    return [part for part in label.split("|") if part.strip()]


def labels_by_name(
    labels: Sequence[str], names: Sequence[str], classes: Sequence[str], policy: ClassPolicy, where: Where
) -> Tensor:
    """Class positions or, in a multi-label task, a (cases, classes) mask. `names` are those of the score columns."""
    multilabel = policy.task == "multilabel"
    positions = {comparable(name): position for position, name in enumerate(classes)}
    spellings, index = distinct(labels, len(labels), "labels")
    if len(names) == 1 and not multilabel:
        scored = positions[comparable(names[0])]
        yes = 1 - scored if comparable(names[0]) in NO else scored  # the column may be prob_0 or prob_negative
        words = _words_for_yes(comparable(names[0]), set(map(comparable, spellings)))
        positions = dict.fromkeys(words, yes) | dict.fromkeys(NO, 1 - yes) | positions
    parts = {label: label_parts(label, positions) if multilabel else [label] for label in spellings}
    found = {label: [positions.get(comparable(part), -1) for part in split] for label, split in parts.items()}
    if unknown := sorted(label for label, indices in found.items() if -1 in indices):
        rows = rows_named(torch.tensor([-1 in found[label] for label in labels]), where)
        several = any("|" in label for label in unknown) and not multilabel
        raise InputError(
            f"{rows}: the label is {listed(repr(label) if label else 'empty' for label in unknown)}, but the classes "
            f"are {listed(classes, 20)}. "
            + ("For several labels per case, set `task: multilabel`." if several else "Correct or remove those cases.")
        )
    if not multilabel:
        return torch.from_numpy(np.array([indices[0] for indices in found.values()], np.int64)[index])
    masks = [[position in indices for position in range(len(classes))] for indices in found.values()]
    return torch.from_numpy(np.array(masks, bool).reshape(len(found), len(classes))[index])


def _score_columns(table: Table) -> tuple[bool, dict[str, str]]:
    """Whether the scores are probabilities, and each class's column."""
    matches = [match for name in table.columns if (match := _SCORE.fullmatch(name))]
    kinds = {match[1].lower() for match in matches}
    if not kinds:
        raise InputError(
            f"There are no scores among {listed(table.columns, 12)}. Name them logit_<class> or prob_<class>."
        )
    if len(kinds) > 1:
        raise InputError("There are both logit_ and prob_ columns. Keep one kind.")
    return kinds == {"prob"}, {match[2]: match[0] for match in matches}


def _as_labelled(columns: dict[str, str], labels: Sequence[str]) -> list[str]:
    """The classes' names. A header such as PROB_MEL has lost their letter case, so the labels' is used."""
    spellings = {comparable(part): part.strip() for label in sorted(set(labels)) for part in label.split("|")}
    return [name if column[0].islower() else spellings.get(comparable(name), name) for name, column in columns.items()]


def _scores(logits: Any, probabilities: Any) -> Tensor:
    if (logits is None) == (probabilities is None):
        raise InputError("Give either logits or probabilities.")
    scores = as_tensor(probabilities if logits is None else logits, "The scores")
    if scores.ndim not in (1, 2) or scores.shape[1:] == (0,):
        raise InputError(f"The scores have the shape {tuple(scores.shape)}. Give (cases, classes).")
    scores = scores if scores.is_floating_point() else scores.double()
    return scores[:, None] if scores.ndim == 1 else scores


def _named_scores(
    logits: Any, probabilities: Any, classes: Sequence[Any] | None
) -> tuple[Tensor, Sequence[Any] | None]:
    """The scores and their classes. A DataFrame's columns name theirs, and are put in the order of `classes`."""
    scores, given = _scores(logits, probabilities), probabilities if logits is None else logits
    headings = _headings(given, "prob" if logits is None else "logit")
    if not headings or classes is None:
        return scores, headings or classes
    names = list(map(as_text, classes))
    return scores[:, _places(headings, names[1:] if len(headings) == 1 else names, "scores")], classes


def _headings(values: Any, prefix: str) -> list[str]:
    """A DataFrame's names for its columns, without the prefix of a table. Its default numbers are no names."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "to_frame"):
        raise InputError("The rows are pandas Series. Give one DataFrame, so that its columns are matched by name.")
    columns = list(getattr(values, "columns", ()))
    if columns == list(range(len(columns))):
        return []
    return [re.sub(rf"(?i)^({prefix})_", "", as_text(name)) for name in columns]


def _places(headings: Sequence[str], names: Sequence[str], what: str) -> list[int]:
    keys, wanted = [*map(comparable, headings)], [*map(comparable, names)]
    if sorted(keys) != sorted(wanted):
        raise InputError(
            f"The columns of the {what} are {listed(headings, 20)}, but the classes are {listed(names, 20)}. Name "
            "the columns after the classes, or give an array in the classes' order."
        )
    return [keys.index(key) for key in wanted]


def _in_order(names: Sequence[str], classes: Sequence[str]) -> bool:
    return len(names) == 1 or same_names(names, classes)


def _column_names(
    scores: Tensor, given: Sequence[Any] | None, default: Sequence[str], policy: ClassPolicy
) -> list[str]:
    width = scores.shape[1]
    binary = width == 1 and policy.task != "multilabel"
    names = list(default if given is None else map(as_text, given))
    names = names or [str(position) for position in range(2 if binary else width)]
    if binary and len(names) == 2:
        return names[1:]
    if len(names) != width:
        raise InputError(
            f"The scores have the shape {tuple(scores.shape)}, but there are {len(names)} classes. Give one column for "
            f"each class."
        )
    return names


def _two_classes(given: Sequence[Any] | None, policy: ClassPolicy) -> tuple[str, ...]:
    """Both names of a binary task, which a single column does not give."""
    if policy.classes or given is None or len(given) != 2:
        return ()
    return tuple(as_text(name) for name in given)


def _label_texts(labels: Any, count: int, numbers_are_names: bool) -> list[str] | None:
    """The labels as text, or None if they are positions or masks."""
    if hasattr(labels, "columns"):
        labels = np.asarray(labels)[:, 0] if len(labels.columns) == 1 else np.asarray(labels)
    if are_numbers(labels) and labels.shape[:1] == (count,) and not numbers_are_names:
        return None
    values = as_list(labels, count, "labels")
    if any(issubclass(kind, str) for kind in set(map(type, values))) or (
        numbers_are_names and np.ndim(values[:1]) == 1
    ):
        return [as_text(value) for value in values]
    return None


def _labels_by_position(labels: Tensor, names: Sequence[str], classes: Sequence[str], policy: ClassPolicy) -> Tensor:
    keys, wanted = [comparable(name) for name in names], [comparable(name) for name in classes]
    keys = [*(key for key in wanted if key not in keys), *keys]  # a binary task's implied class comes first
    labels = labels.reshape(len(labels), labels[:1].numel()).double()
    multilabel = policy.task == "multilabel"
    if labels.shape[1] == len(keys):
        wrong = ((labels != 0) & (labels != 1)).any(dim=1) | ((labels.sum(dim=1) != 1) & (not multilabel))
        expected = "a row of 0 and 1" + ("" if multilabel else " with a single 1")
        positions = labels.argmax(dim=1)
    elif labels.shape[1] <= 1 and not multilabel:
        positions = labels.flatten()
        _check_not_names(positions, keys)
        numbers = positions.numpy()
        wrong = torch.from_numpy(numbers != numbers.round().clip(0, len(keys) - 1))
        expected = f"a position from 0 to {len(keys) - 1}"
    else:
        raise InputError(
            f"`labels` has {labels.shape[1]} columns, but there are {len(keys)} classes. Give one column for each "
            f"class."
        )
    if wrong.any():
        raise InputError(
            f"{rows_named(wrong, by_position)}: the label is not {expected}. Correct it, or give names as text."
        )
    if multilabel:
        return labels.bool()[:, [keys.index(key) for key in wanted]]
    return torch.tensor([wanted.index(key) for key in keys]).index_select(0, positions.long())


def _check_not_names(positions: Tensor, keys: Sequence[str]) -> None:
    """With the classes "1", "2" and "3", the label 1 could be the first or the second."""
    if all(key == str(position) for position, key in enumerate(keys)):
        return
    numbers = [as_text(position) for position in positions.unique().tolist()]
    if set(numbers) <= set(keys) and any(str(keys.index(number)) != number for number in numbers):
        raise InputError("The labels could be the classes' names or their positions. Give the names as text.")


def several_labels(label: Any, classes: Sequence[str]) -> list[str]:
    spellings = {comparable(name): name for name in classes}
    if isinstance(label, str):
        if (keys := set(map(comparable, label_parts(label, spellings)))) <= spellings.keys():
            return [name for key, name in spellings.items() if key in keys]
    elif len(row := np.ravel(label).tolist()) == len(classes) and set(row) <= {0, 1}:
        return [name for name, has in zip(classes, row, strict=True) if has]
    raise InputError(
        f"The label {label!r:.80} does not fit {listed(classes, 20)}. Give 0 or 1 for each, or names joined by |."
    )


def class_index(label: Any, classes: Sequence[str]) -> int:
    values: list[Any] = np.ravel(label.tolist() if isinstance(label, torch.Tensor) else label).tolist()
    if len(values) == len(classes) and values.count(1) == 1 and values.count(0) == len(values) - 1:
        return values.index(1)
    if len(values) == 1 and isinstance(values[0], str):
        names = [comparable(name) for name in classes]
        if comparable(values[0]) in names:
            return names.index(comparable(values[0]))
    if len(values) == 1 and values[0] in range(len(classes)):
        return int(values[0])
    raise InputError(
        f"The label {listed(map(repr, values))} is not a class. Give one of {listed(classes, most=12)}, its index "
        f"from 0 to {len(classes) - 1}, or a one-hot row."
    )


def as_names(labels: Sequence[str], scores: ClassScores) -> Sequence[str]:
    """Labels that are all positions of score columns, as those columns' names. Any others stay as they are."""
    positions = {str(position): name for position, name in enumerate(scores.columns)} | {"": ""}
    are_positions = len(scores.columns) > 1 and not any(name.isdigit() for name in scores.columns)
    return [positions[label] for label in labels] if are_positions and set(labels) <= positions.keys() else labels
