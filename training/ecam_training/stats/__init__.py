"""Metrics, confidence intervals and threshold selection, computed on NumPy arrays."""
