"""Numbers that may tell a good draft from a bad one. They never see a reference."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monai_conformal.errors import InputError, listed
from monai_conformal.gate.drafts import Draft
from monai_conformal.gate.labelers.base import LABELS, ReportLabels
from monai_conformal.gate.policy import GatePolicy, label_called
from monai_conformal.gate.similarity import Floats, graph_measures, lexical_graphs, words
from monai_conformal.tables.table import header_key

Meanings = Mapping[str, Sequence[str]]


def finding_labels(policy: GatePolicy, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The labels by which a draft states each finding. One that is called like a label needs no entry."""
    given = {header_key(name): labels for name, labels in policy.findings.items()}
    if unmatched := given.keys() - set(names):
        remedy = "Correct the policy" if names else "Remove that key if there is no classifier"
        raise InputError(
            f"The policy's `findings` key names {listed(sorted(unmatched))}, but the drafts have "
            f"{listed(names, 20) or 'no finding_ columns'}. {remedy}."
        )
    namesakes = {name: (label,) for name in names if (label := label_called(name))}
    known = namesakes | given
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"The gate can't tell whether a draft contradicts {listed(unknown)}. List the labels in the policy, "
            f"like `findings: {{{unknown[0]}: [Pneumothorax, Pleural Effusion]}}`, or [] if drafts never mention that "
            f"finding."
        )
    return {name: known[name] for name in names}


def is_stated(labels: ReportLabels, meaning: Sequence[str]) -> bool:
    """Suspected counts too."""
    return not (labels.positive.isdisjoint(meaning) and labels.uncertain.isdisjoint(meaning))


def contradictions(labels: ReportLabels, states: Mapping[str, str], meanings: Meanings) -> Iterator[str]:
    """Silence contradicts a ruled-in finding, since a report lists what is there."""
    for name, meaning in meanings.items():
        if meaning and states[name] != "undetermined" and is_stated(labels, meaning) != (states[name] == "ruled_in"):
            yield f"{name}, which is {states[name].replace('_', ' ')}"


Entail = Callable[[Sequence[str]], tuple[Floats, Floats]]

_LARGEST = 1e30  # trees compute in float32
_SIDES = {"ruled_out": -1, "undetermined": 0, "ruled_in": 1}


def features_of(
    drafts: Sequence[Draft], labels: Sequence[Sequence[ReportLabels]] | None, meanings: Meanings, entail: Entail | None
) -> dict[str, Floats]:
    """By name, for drafts with the same inputs. `labels` are each case's: the draft's, then its samples'."""
    lengths = np.log1p([[len(words(text)) for text in (draft.text, *draft.samples)] for draft in drafts])
    columns: dict[str, ArrayLike] = {"length": lengths[:, 0]}
    if drafts[0].samples:
        columns["samples_length"] = lengths[:, 1:].mean(axis=1).round(9)
        columns |= _of_samples(drafts, labels, entail)
    if labels:
        columns |= _of_labels(labels)
    for name, meaning in meanings.items():
        sides = np.array([_SIDES[draft.findings[name]] for draft in drafts])
        columns[f"finding {name}"] = sides
        if labels and meaning:
            columns[f"agrees on {name}"] = sides * [1 if is_stated(own[0], meaning) else -1 for own in labels]
    if drafts[0].likelihood is not None:
        columns["likelihood"] = np.array([draft.likelihood for draft in drafts], dtype=float)
    for name in sorted(drafts[0].features):
        columns[f"feature_{name}"] = [draft.features[name] for draft in drafts]
    return {name: _usable(np.asarray(column, dtype=float)) for name, column in columns.items()}


def _usable(values: Floats) -> Floats:
    return np.where(abs(values) < _LARGEST, values, np.nan)


def _of_samples(
    drafts: Sequence[Draft], labels: Sequence[Sequence[ReportLabels]] | None, entail: Entail | None
) -> dict[str, Floats]:
    """The twelve of Gui et al., or six without entailment, and how far the draft itself is from its samples."""
    graphs: dict[str, list[NDArray[Any]]] = defaultdict(list)
    for case, draft in enumerate(drafts):
        texts = (draft.text, *draft.samples)
        jaccard, overlap = lexical_graphs(texts)
        graphs["jaccard"].append(jaccard)
        graphs["overlap"].append(overlap)
        if entail:
            follows, clashes = entail(texts)
            graphs["entailment"].append((follows + follows.T) / 2)
            graphs["contradiction"].append(1 - (clashes + clashes.T) / 2)
            graphs["same"].append(np.minimum(follows, follows.T) > 0.5)
        elif labels:
            graphs["same"].append(np.array([[one == other for other in labels[case]] for one in labels[case]]))
        else:
            graphs["same"].append(jaccard == 1)
    stacks = {name: np.stack(each) for name, each in graphs.items()}
    shares, overlaps = _meaning_shares(stacks.pop("same")), stacks.pop("overlap")
    count = shares.shape[1]
    columns = {
        "meanings": (1 / shares).mean(axis=1),
        "semantic_entropy": -np.log(shares).mean(axis=1),
        "lexical_similarity": (overlaps.sum(axis=(1, 2)) - count) / (count * (count - 1)),
        "own_meaning": shares[:, 0],
        "own_similarity": overlaps[:, 0, 1:].mean(axis=1),
    }
    for kind, stack in stacks.items():
        columns |= {f"{kind}_{name}": values for name, values in graph_measures(stack).items()}
    return {name: values.round(9) for name, values in columns.items()}  # equal cases stay tied on another machine


def _meaning_shares(same: NDArray[np.bool_]) -> Floats:
    """(cases, drafts): the share of a case's drafts that mean the same, directly or through others.

    Two drafts mean the same if each entails the other. Without an entailment model their labels must be equal, and
    without a labeler their words.
    """
    for _ in range(same.shape[1].bit_length()):
        same = same @ same
    return np.asarray(same.mean(axis=2))


def _of_labels(labels: Sequence[Sequence[ReportLabels]]) -> dict[str, Floats]:
    masks = {each: [name in each.positive for name in LABELS] for each in {each for own in labels for each in own}}
    positive = np.array([[masks[each] for each in own] for own in labels], dtype=float)
    columns = {f"says {name}": positive[:, 0, place] for place, name in enumerate(LABELS)}
    columns["stated"] = positive[:, 0, :-1].sum(axis=1)
    columns["suspected"] = np.array([len(own[0].uncertain) for own in labels], dtype=float)
    if positive.shape[1] > 1:
        columns["samples_without_finding"] = positive[:, 1:, -1].mean(axis=1)
        columns["samples_differ_by"] = abs(positive[:, 1:] - positive[:, :1]).sum(axis=2).mean(axis=1)
    return columns
