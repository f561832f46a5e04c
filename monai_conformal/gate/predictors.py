"""Predictors of alignment, kept as plain numbers. Only fitting needs scikit-learn or XGBoost."""

import json
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from monai_conformal.errors import InputError
from monai_conformal.gate.policy import PredictorName
from monai_conformal.gate.similarity import Floats
from monai_conformal.stored import Stored

_TREES = 100
_MOST_LEAVES = 64


class Tree(Stored):
    """A node with `left` -1 is a leaf. At any other, a case goes left if its feature is at most the threshold."""

    feature: tuple[int, ...]
    threshold: tuple[float, ...]
    left: tuple[int, ...]
    right: tuple[int, ...]
    value: tuple[float, ...]

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        nodes = list(zip(self.left, self.right, self.feature, self.threshold, self.value, strict=True))
        for node, (left, right, feature, *_) in enumerate(nodes):
            if feature < 0 or not (left == -1 or node < min(left, right) <= max(left, right) < len(nodes)):
                raise ValueError("a tree is broken")
        return self

    def __call__(self, features: NDArray[np.float32]) -> Floats:
        feature, threshold, left, right = map(np.array, (self.feature, self.threshold, self.left, self.right))
        node = np.zeros(len(features), dtype=int)
        while (rows := np.flatnonzero(left[node] >= 0)).size:
            at = node[rows]
            node[rows] = np.where(features[rows, feature[at]] <= threshold[at], left[at], right[at])
        return np.array(self.value)[node]


class Predictor(Stored):
    """A weighted sum of the features, plus the trees' values. Higher is better."""

    weights: tuple[float, ...]
    bias: float = 0
    trees: tuple[Tree, ...] = ()

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        if any(not tree.feature or max(tree.feature) >= len(self.weights) for tree in self.trees):
            raise ValueError("a tree does not fit the features")
        return self

    def __call__(self, features: Floats) -> Floats:
        single = features.astype(np.float32)
        scores = (features * self.weights).sum(axis=1) + self.bias + sum(tree(single) for tree in self.trees)
        return np.asarray(scores.round(9))  # equal cases must stay tied, or a new one would outrank them all


def fit_predictor(name: PredictorName, features: Floats, aligned: NDArray[np.bool_]) -> Predictor:
    nothing = (0.0,) * features.shape[1]
    if aligned.all() or not aligned.any():
        return Predictor(weights=nothing)
    if name == "logistic":
        return _logistic(features, aligned)
    return Predictor(weights=nothing, trees=(_forest if name == "random_forest" else _boosted)(features, aligned))


def _logistic(features: Floats, aligned: NDArray[np.bool_]) -> Predictor:
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(features)
    model = LogisticRegression(C=0.03, max_iter=1000).fit(scaler.transform(features), aligned)
    weights = model.coef_[0] / scaler.scale_
    return Predictor(weights=weights.tolist(), bias=model.intercept_[0] - weights @ scaler.mean_)


def _forest(features: Floats, aligned: NDArray[np.bool_]) -> tuple[Tree, ...]:
    """The trees of RandomForestClassifier with seed 0, which takes longer to set up each than to grow it."""
    from sklearn.tree import DecisionTreeClassifier

    single, count, random = features.astype(np.float32), len(features), np.random.RandomState()
    grower = DecisionTreeClassifier(
        min_samples_leaf=5, max_features="sqrt", max_leaf_nodes=_MOST_LEAVES, random_state=random
    )

    def grown(seed: int) -> Any:
        random.seed(seed)
        times_drawn = np.bincount(random.randint(count, size=count), minlength=count)
        random.seed(seed)
        return grower.fit(single, aligned, times_drawn, check_input=False).tree_

    return tuple(
        Tree(
            feature=tree.feature.clip(min=0).tolist(),
            threshold=tree.threshold.tolist(),
            left=tree.children_left.tolist(),
            right=tree.children_right.tolist(),
            value=(tree.value[:, 0, 1] / _TREES).tolist(),
        )
        for tree in map(grown, np.random.RandomState(0).randint(2**31 - 1, size=_TREES))
    )


def _boosted(features: Floats, aligned: NDArray[np.bool_]) -> tuple[Tree, ...]:
    try:
        import xgboost
    except ImportError:
        raise InputError(
            "predictor xgboost needs the extra xgboost. Run pip install xgboost-cpu, or on macOS pip install xgboost."
        ) from None

    settings = {"objective": "binary:logistic", "base_score": 0.5, "max_depth": 3, "eta": 0.05, "min_child_weight": 2}
    booster = xgboost.train(settings, xgboost.DMatrix(features, aligned), _TREES)
    return tuple(
        map(_from_xgboost, json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"])
    )


def _from_xgboost(tree: dict[str, Any]) -> Tree:
    """It goes left strictly below a threshold, and keeps a leaf's value in the threshold's place."""
    numbers = np.array(tree["split_conditions"], dtype=np.float32)
    return Tree(
        feature=tree["split_indices"],
        threshold=np.nextafter(numbers, np.float32(-np.inf)).tolist(),
        left=tree["left_children"],
        right=tree["right_children"],
        value=numbers.tolist(),
    )
