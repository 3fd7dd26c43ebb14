"""The screen graph: preprocessing, quality metrics, the network and pooling, as a single graph.

Its inputs are a batch of raw screens and the `PreprocessingInputs` of their field of view. Its outputs are the logits,
the quality metrics, the out-of-distribution distance and the heatmap.
"""
