"""From a policy and labelled scores to a calibration, and from a calibration to the decision for a case."""
