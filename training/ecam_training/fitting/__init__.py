"""Training one model on one split: augmentation, optimization, weight rounding and calibration."""
