"""The ledger and the files beside it. Every query is here, unless only one other part of the node needs it."""
