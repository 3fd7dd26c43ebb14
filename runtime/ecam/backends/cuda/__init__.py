"""GPU backends, and the CUDA executor that they share."""
