# What is promised, and for which groups. Give this file to both infer and calibrate.

task: segmentation
# In each group, a structure's possible mask misses on average at most this share of its true voxels, and the interval
# of its size misses the true size for at most this share of cases.
alpha: 0.1

# The structures in the network's order, without the background. In a label map the first is 1, the next 2 and so on,
# unless `values` say otherwise: {name: liver, values: [1, 2]}. A DICOM SEG's segments are found by name, title or code.
$classes
# softmax: a voxel is of one structure. sigmoid: structures may overlap.
$activation

# Each group gets its own thresholds and needs its own cases: 9 with the structure for alpha 0.1.
groups:
  - attribute: sex  # or age, ethnicity, view, or a DICOM keyword such as Manufacturer
#  - attribute: age
#    bins: [40, 65]

# Of the masks that are accepted without correction, at most the share `fdr` have a Dice below `dice`.
accept: {dice: 0.8, fdr: 0.1}

# Only a finding is ever ruled in or out. It is present when the true mask has one of its structures.
#   miss_rate         of patients who have it, at most this share is ruled out
#   false_alarm_rate  of patients who don't, at most this share is ruled in
#   ppv               of those ruled in, at least this share has it
$findings

# How the bundle is run. These settings go into the calibration, where report and serve find them.
model:
#  loader: grey      # grey or rgb if the bundle was written for PNG or JPEG, own if for DICOM
#  outputs: logits   # softmax or sigmoid if the network itself ends in one; its postprocessing does not count
#  input: volume     # image to score each file as one case
#  selection:        # which images the model may see. Without it, any other image leaves its study undetermined
#    modality: $modality
#  notice: For research only.  # printed in every report
