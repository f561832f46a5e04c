"""The conformal libraries, in their own environment. Each line of input names a job; the answer is its seconds."""

import sys
import time
import types
import warnings
from importlib.util import find_spec

import numpy as np
import torch
from deel.puncc.api import nonconformity_scores, prediction_sets
from deel.puncc.api.calibration import BaseCalibrator
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

# TorchCP's top level imports its graph and language parts, and its training losses import torchsort.
sys.modules["torchsort"] = types.SimpleNamespace(soft_rank=None, soft_sort=None)
package = types.ModuleType("torchcp")
package.__path__ = list(find_spec("torchcp").submodule_search_locations)
sys.modules["torchcp"] = package
from torchcp.classification.predictor import SplitPredictor  # noqa: E402
from torchcp.classification.score import APS  # noqa: E402

ALPHA = 0.1


def softmax(logits):
    return torch.from_numpy(logits).softmax(dim=1).numpy()


def torchcp(logits, labels):
    predictor = SplitPredictor(APS(randomized=False))
    predictor.calculate_threshold(torch.from_numpy(logits), torch.from_numpy(labels), ALPHA)
    return lambda new: predictor.predict_with_logits(torch.from_numpy(new)).numpy()


class Softmax(ClassifierMixin, BaseEstimator):
    def fit(self, logits, labels=None):
        self.classes_, self.n_features_in_ = np.arange(logits.shape[1]), logits.shape[1]
        return self

    def predict_proba(self, logits):
        return softmax(logits)

    def predict(self, logits):
        return logits.argmax(axis=1)


def mapie(logits, labels):
    """It always draws its boundary at random when it calibrates."""
    classifier = SplitConformalClassifier(Softmax().fit(logits), 1 - ALPHA, "aps", random_state=0)
    classifier.conformalize(logits, labels)
    options = {"include_last_label": "randomized"}
    return lambda new: classifier.predict_set(new, conformity_score_params=options)[1][:, :, 0]


def puncc(logits, labels):
    """Its quantile is taken once here, which its own `calibrate` would repeat for every case."""
    score = nonconformity_scores.raps_score_builder(lambd=0, k_reg=1, rand=False)
    sets = prediction_sets.raps_set_builder(lambd=0, k_reg=1, rand=False)
    calibrator = BaseCalibrator(nonconf_score_func=score, pred_set_func=sets)
    calibrator.fit(y_true=labels, y_pred=softmax(logits))
    quantile = calibrator.compute_quantile(alpha=ALPHA)
    return lambda new: sets(softmax(new), quantile)[0]


def whole(library, data):
    groups = range(data["groups"].max() + 1)
    fitted = [library(data["logits"][own], data["labels"][own]) for own in (data["groups"] == n for n in groups)]
    return fitted, [predict(data["new_logits"][data["new_groups"] == n]) for n, predict in enumerate(fitted)]


def as_mask(parts, data):
    """Not timed, so that no library pays for our format."""
    mask = np.zeros(data["new_logits"].shape, dtype=bool)
    for group, part in enumerate(parts):
        rows = np.flatnonzero(data["new_groups"] == group)
        if isinstance(part, list):
            mask[rows.repeat([*map(len, part)]), np.concatenate(part)] = True
        else:
            mask[rows] = part
    return mask


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    data, fitted = dict(np.load(sys.argv[1])), {}
    for line in sys.stdin:
        name, job, argument = line.split()
        start = time.perf_counter()
        if job == "whole":
            fitted[name], parts = whole({"TorchCP": torchcp, "MAPIE": mapie, "PUNCC": puncc}[name], data)
        else:
            for row in range(int(argument)):
                fitted[name][data["new_groups"][row]](data["new_logits"][row : row + 1])
        seconds = time.perf_counter() - start
        if job == "whole":
            np.save(argument, as_mask(parts, data))
        print(seconds, flush=True)


main()
