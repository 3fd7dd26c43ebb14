"""Image processing from a frame to the network's input: field detection, resizing, filling and the quality check."""
