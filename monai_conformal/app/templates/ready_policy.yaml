# What is promised, and for which groups. Give this file to both infer and calibrate.
# It is the policy that was written for this bundle. Change the rates and groups to suit your site:
#   alpha             the set, interval or mask misses the truth for at most this share of each group
#   groups            each gets its own thresholds and needs its own cases
#   miss_rate         of patients who have a finding, at most this share is ruled out; 0.05 needs 19 of them per group
#   false_alarm_rate  of patients who don't, at most this share is ruled in
#   ppv               of those ruled in, at least this share has it

$policy
