# What is promised, and for which groups. Give this file to both infer and calibrate.

# multiclass: one class is true. ordinal: the classes are grades, in order. multilabel: any number are true.
task: $task
# The set misses the truth for at most this share of each group.
alpha: 0.1

# One name per output of the network. The bundle's own names may come in any order, new names in the network's.
$classes

# Each group gets its own thresholds and needs its own cases: 9 for alpha 0.1, and 19 with a finding for a rate of 0.05.
groups:
  - attribute: sex  # or age, ethnicity, view, or a DICOM keyword such as Manufacturer
#  - attribute: age
#    bins: [40, 65]
#  - attribute: first_study  # decides more where many studies are repeats

# Only a finding is ever ruled in or out. If a multi-label task lists none, each label is one, with both rates at alpha.
#   miss_rate         of patients who have it, at most this share is ruled out
#   false_alarm_rate  of patients who don't, at most this share is ruled in
#   ppv               of those ruled in, at least this share has it
$findings

# For `labels from-reports`: the labeler's labels that make a class. One that is named like a label needs no entry.
#report_labels:
#  my_class: [Consolidation, Pneumonia]

# How the bundle is run. These settings go into the calibration, where report and serve find them.
model:
#  loader: grey      # grey or rgb if the bundle was written for PNG or JPEG, own if for DICOM
#  outputs: logits   # softmax or sigmoid if the network itself ends in one; its postprocessing does not count
#  input: image      # volume to score a series as one case
#  selection:        # which images the model may see. Without it, any other image leaves its study undetermined
#    modality: [CR, DX]
#    body_part: CHEST
#  notice: For research only.  # printed in every report
