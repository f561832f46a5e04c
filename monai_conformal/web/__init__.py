"""The dashboard and the review queue of a node."""
