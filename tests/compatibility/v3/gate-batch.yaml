mode: batch
fdr: 0.2
groups: [sex]
