"""Scoring of recorded and live video, with a tracked field of view and smoothed alerts."""
