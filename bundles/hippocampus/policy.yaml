task: segmentation
alpha: 0.1
classes:
  - {name: anterior, title: Anterior hippocampus}
  - {name: posterior, title: Posterior hippocampus}
accept: {dice: 0.8, fdr: 0.1}
