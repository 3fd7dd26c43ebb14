"""Scoring of labeled frames, and the metrics that are computed from the scores."""
