"""Evaluation over repeated splits, with its figures and pages."""
