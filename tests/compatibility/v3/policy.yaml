method: gaps
alpha: 10%
outlier_rate: 0.02
groups:
  - sex
  - {attribute: age, bins: [50]}
classes:
  - {name: effusion, title: Pleural effusion, code: {scheme: SCT, value: "60046008", meaning: Pleural effusion}}
  - other
  - no_finding
findings:
  effusion: {classes: effusion, miss_rate: 0.1, false_alarm_rate: 0.1}
  abnormal: {classes: [effusion, other], miss_rate: 0.15, false_alarm_rate: 0.1}
