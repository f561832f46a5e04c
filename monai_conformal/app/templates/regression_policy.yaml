# The policy says what is guaranteed, and for which groups. Give this file to both `infer` and `calibrate`.

task: regression
# In each group, the interval misses the true value for at most this share of cases (1 - coverage).
alpha: 0.1

# The unit of the labels and of the outputs, after the bundle's postprocessing. It is a UCUM code, such as
# mo (months), a (years), mm, mL, "%" or "1" (none).
# unit: mo  # FILL THIS IN: every report prints it, so it is never guessed
# quantity: {name: bone_age, title: Bone age}  # what is measured
# range: [0, 228]  # the values that are possible

# List the network's outputs in order: pred alone, pred and sigma (a standard deviation), or pred, lower and upper.
$outputs

# Each group gets its own thresholds, so each needs its own calibration cases: at least 9 for an alpha of 0.1, and at
# least 19 with the finding for a miss rate of 0.05.
groups:
  - attribute: sex  # or age, ethnicity, view, or a DICOM keyword such as Manufacturer
#  - attribute: age
#    bins: [40, 65]

# Only findings are ruled in or out. A finding is present when the true value is at least `above`, or under `below`.
#   miss_rate         of the patients with the finding, at most this share is ruled out (1 - sensitivity)
#   false_alarm_rate  of the patients without the finding, at most this share is ruled in (1 - specificity)
#   ppv               of the patients who are ruled in, at least this share has the finding
#findings:
#  my_finding:
#    above: 120
#    miss_rate: 0.05
#    false_alarm_rate: 0.05
#    ppv: 0.5

# These settings say how the bundle is run. They are stored in the calibration, so `report` and `serve` use them too.
model:
#  loader: grey      # grey or rgb if the bundle was written for PNG or JPEG, own if for DICOM
#  input: image      # use volume to score each series as one case
#  selection:        # the images that the model is for. Without it, an unrelated image leaves its study undetermined
#    modality: [CR, DX]
#    body_part: HAND
#  notice: For research only.  # printed in every report
