"""The network optimized for inference, and the PyTorch backend that runs it."""
