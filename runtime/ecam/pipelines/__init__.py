"""Pipelines, which turn a frame and its field of view into logits and a heatmap, or into a rejection."""
