task: segmentation
alpha: 0.1
classes: [body, spot]
accept: {dice: 0.7, fdr: 0.2}
model: {selection: {modality: CT}}
findings:
  spot: {miss_rate: 0.1, false_alarm_rate: 0.1}
