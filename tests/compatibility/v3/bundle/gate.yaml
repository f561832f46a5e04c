mode: stream
fdr: 0.25
labeler: none
findings: {effusion: [], abnormal: []}
