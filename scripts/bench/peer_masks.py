"""MAPIE's side of `masks`. It runs in the peers' environment, and prints its seconds and its threshold as a logit."""

import sys
import time
import warnings

import numpy as np
from mapie.risk_control import SemanticSegmentationController

BATCH = 10  # it holds each mask once per threshold, which for all 500 at once is 39 GB

warnings.simplefilter("ignore")
data = np.load(sys.argv[1])
probabilities, masks = 1 / (1 + np.exp(-data["scores"][:, None])), data["masks"][:, None]
start = time.process_time()
controller = SemanticSegmentationController(lambda given: given, risk="recall", method="crc", target_level=0.9)
for first in range(0, len(masks), BATCH):
    controller.compute_risks(probabilities[first : first + BATCH], masks[first : first + BATCH])
[threshold] = controller.compute_best_predict_param().best_predict_param
print(time.process_time() - start, np.log(threshold / (1 - threshold)))
