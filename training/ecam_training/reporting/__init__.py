"""Rendering of an evaluation as an HTML page, SVG plots, CSV tables and a text summary."""
