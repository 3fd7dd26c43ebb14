"""Rendering of results: heatmap overlays, redaction and self-contained HTML pages."""
