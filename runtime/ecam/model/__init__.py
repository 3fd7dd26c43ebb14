"""The contents of a model file: its model card, its tensor names, and the tolerances of its outputs."""
