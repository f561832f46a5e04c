fdr: 0.2
confidence: on_average
labeler: none
