mode: stream
fdr: 0.2
confidence: 0.9
predictor: logistic
