"""Parsing of manifests and class directories into rows. No image is opened here."""
