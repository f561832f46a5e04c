method: gaps
alpha: 0.1
outlier_rate: 0.01
groups:
  - attribute: sex
  - attribute: age
    bins: [50]
classes: # an image has the first that applies
  - name: pneumothorax
    title: Pneumothorax
    code: {scheme: SCT, value: "36118008", meaning: Pneumothorax}
  - name: effusion
    title: Pleural effusion
    code: {scheme: SCT, value: "60046008", meaning: Pleural effusion}
  - name: airspace
    title: Airspace opacity
  - name: other
    title: Other finding
  - name: no_finding
    title: No finding
report_labels: # for `labels from-reports`: the labeler's labels that make each class
  pneumothorax: [Pneumothorax]
  effusion: [Pleural Effusion]
  airspace: [Pneumonia, Consolidation, Edema, Atelectasis, Lung Opacity]
  other: [Cardiomegaly, Lung Lesion, Pleural Other, Unlisted] # it has none for emphysema or hernia
  no_finding: [No Finding]
findings:
  pneumothorax:
    title: Pneumothorax
    classes: [pneumothorax]
    code: {scheme: SCT, value: "36118008", meaning: Pneumothorax}
    miss_rate: 0.1
    false_alarm_rate: 0.1
    ppv: 0.5
  pleural:
    title: Pneumothorax or pleural effusion
    classes: [pneumothorax, effusion]
    miss_rate: 0.1
    false_alarm_rate: 0.1
    ppv: 0.5
  abnormal:
    title: Any of 14 chest findings
    classes: [pneumothorax, effusion, airspace, other]
    miss_rate: 0.1
    false_alarm_rate: 0.1
    ppv: 0.5
