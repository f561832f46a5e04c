task: regression
alpha: 0.1
unit: mo
outputs: [pred, sigma]
groups: [sex]
findings:
  older: {above: 120, miss_rate: 0.1, false_alarm_rate: 0.1}
