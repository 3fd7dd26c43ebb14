"""Labeled frames: loading a dataset, splitting it by patient, and simulating image degradations."""
