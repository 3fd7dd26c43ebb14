"""Applications built on a classifier: batch scoring, the live viewer, the review page and the installation check."""
