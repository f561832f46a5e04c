# The policy says what is guaranteed, and for which groups. Give this file to both `infer` and `calibrate`.

# The task is multiclass (one class is true), ordinal (the classes are ordered grades) or multilabel (any number are).
task: $task
# In each group, the prediction set misses the ground truth for at most this share of cases (1 - coverage).
alpha: 0.1$per_class

# Give one name for each output of the network. The bundle's own names may be in any order. If you rename the classes,
# keep the network's order.
$classes

# Each group gets its own thresholds, so each needs its own calibration cases: at least 9 for an alpha of 0.1, and at
# least 19 with the finding for a miss rate of 0.05.
groups:
  - attribute: sex  # or age, ethnicity, view, or a DICOM keyword such as Manufacturer
#  - attribute: age
#    bins: [40, 65]
#  - attribute: first_study  # separates a patient's first study from repeats, which helps if repeats are common

# Only findings are ruled in or out. If a multi-label task lists none, each label is a finding with both rates at alpha.
#   miss_rate         of the patients with the finding, at most this share is ruled out (1 - sensitivity)
#   false_alarm_rate  of the patients without the finding, at most this share is ruled in (1 - specificity)
#   ppv               of the patients who are ruled in, at least this share has the finding
$findings

# For `labels from-reports`, list the labeler's labels that make up each class. A class with a label's name needs none.
#report_labels:
#  my_class: [Consolidation, Pneumonia]

# These settings say how the bundle is run. They are stored in the calibration, so `report` and `serve` use them too.
model:
#  loader: grey      # grey or rgb if the bundle was written for PNG or JPEG, own if for DICOM
#  outputs: logits   # softmax or sigmoid if that is the network's final activation; postprocessing does not count
#  input: image      # use volume to score each series as one case
#  selection:        # the images that the model is for. Without it, an unrelated image leaves its study undetermined
#    modality: [CR, DX]
#    body_part: CHEST
#  notice: For research only.  # printed in every report
