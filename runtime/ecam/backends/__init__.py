"""Backends, which run a model: one module per library. Those in `cuda` share one executor."""
