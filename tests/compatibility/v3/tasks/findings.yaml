alpha: 0.1
groups: [sex]
findings:
  effusion: {classes: effusion, miss_rate: 0.1, false_alarm_rate: 0.1, ppv: 0.5}
  abnormal: {classes: [effusion, other], miss_rate: 0.15, false_alarm_rate: 0.1, npv: 0.6}
