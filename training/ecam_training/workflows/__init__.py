"""The end-to-end implementations of `ecam train`, `ecam evaluate` and `ecam set-threshold`."""
