"""A new calibration from the node's labelled cases: proposing it, comparing it, and switching to it."""
