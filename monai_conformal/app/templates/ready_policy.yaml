# The policy says what is guaranteed, and for which groups. Give this file to both `infer` and `calibrate`.
# This policy was written for this bundle. Change the rates and groups to suit your site:
#   alpha             in each group, the set, interval or mask misses at most this share of the ground truth
#   groups            each group gets its own thresholds, and so needs its own calibration cases
#   miss_rate         of the patients with the finding, at most this share is ruled out (1 - sensitivity).
#                     A rate of 0.05 needs at least 19 such patients in each group
#   false_alarm_rate  of the patients without the finding, at most this share is ruled in (1 - specificity)
#   ppv               of the patients who are ruled in, at least this share has the finding

$policy
