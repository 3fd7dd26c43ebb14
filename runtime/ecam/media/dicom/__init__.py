"""Decoding of DICOM files. Only pixels and frame times leave this package, and no other tag."""
