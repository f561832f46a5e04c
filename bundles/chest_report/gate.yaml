# Release a draft only where, with 90% confidence, at most 20% of such drafts differ from the report in any label.
mode: stream
fdr: 0.2
confidence: 0.9
min_matches: 14
