"""Whether the promises hold at this node: cases, labels, drift alarms and the calibrations in use."""
