"""Postprocessing of network outputs: frame scores, regions, and out-of-distribution detection."""
