"""The public inference API: `Classifier` and its `Prediction`."""
