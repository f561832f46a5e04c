# The policy says what is guaranteed, and for which groups. Give this file to both `infer` and `calibrate`.

task: segmentation
# In each group, a structure's possible mask misses on average at most this share of its true voxels, and the interval
# of its size misses the true size for at most this share of cases.
alpha: 0.1

# The structures go in network order, without the background. In a label map the first is 1, the next 2 and so on,
# unless `values` say otherwise: {name: liver, values: [1, 2]}. A DICOM SEG's segments are found by name, title or code.
$classes
# With softmax, each voxel belongs to one structure. With sigmoid, structures may overlap.
$activation

# Each group gets its own thresholds, so each needs its own calibration cases: at least 9 with the structure for an
# alpha of 0.1.
groups:
  - attribute: sex  # or age, ethnicity, view, or a DICOM keyword such as Manufacturer
#  - attribute: age
#    bins: [40, 65]

# Of the masks that are accepted without correction, at most the share `fdr` have a Dice below `dice`.
accept: {dice: 0.8, fdr: 0.1}

# Only findings are ruled in or out. A finding is present when the ground-truth mask has one of its structures.
#   miss_rate         of the patients with the finding, at most this share is ruled out (1 - sensitivity)
#   false_alarm_rate  of the patients without the finding, at most this share is ruled in (1 - specificity)
#   ppv               of the patients who are ruled in, at least this share has the finding
$findings

# These settings say how the bundle is run. They are stored in the calibration, so `report` and `serve` use them too.
model:$reading
#  outputs: logits   # softmax or sigmoid if that is the network's final activation; postprocessing does not count
#  selection:        # the images that the model is for. Without it, an unrelated image leaves its study undetermined
#    modality: $modality
#  notice: For research only.  # printed in every report
