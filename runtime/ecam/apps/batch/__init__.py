"""Scoring of files and live feeds into CSV tables, locally or on a Dask cluster."""
