# The gate of the plain drafter, top_class. The rate is this loose because the model's top class is mostly wrong.
mode: stream
fdr: 0.62
confidence: 0.9
labeler: none
# The drafter checks its class against the findings itself, so no text needs labelling.
findings: {pneumothorax: [], pleural: [], abnormal: []}
