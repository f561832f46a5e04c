task: segmentation
alpha: 0.1
groups:
  - {attribute: age, bins: [40, 65]}
classes:
  - {name: lesion, title: Skin lesion, values: [255]}
accept: {dice: 0.8, fdr: 0.1}
