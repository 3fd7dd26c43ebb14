"""Limits on the size of inputs. docs/limits.md gives the reasons."""

MIN_SIDE_LENGTH = 16
"""The minimum width and height of a frame, and of a field of view at its working size, in pixels."""
MAX_PIXELS = 50_000_000
"""The maximum pixel count of a frame."""
MAX_WORKING_PIXELS = 9_000_000
"""The maximum pixel count of a field of view at its working size."""
MAX_DEFLATED_HEADER_BYTES = 4 << 20
"""The maximum size of the header of a deflated DICOM file, after decompression."""
MAX_MODEL_BYTES = 1 << 30
MAX_CARD_BYTES = 1 << 20
MAX_CLASSES = 100
MAX_MANIFEST_ROWS = 1_000_000
MAX_MANIFEST_BYTES = 256 << 20
MAX_XLSX_RATIO = 100
"""The maximum ratio of an xlsx file's uncompressed size to its file size."""
XLSX_ALWAYS_ALLOWED_BYTES = 16 << 20
"""The uncompressed size up to which `MAX_XLSX_RATIO` does not apply."""
MAX_SCREEN_SIZE = 4096, 2160
"""The largest width and height that a GPU backend accepts. The field of view of a larger frame is resized first."""
