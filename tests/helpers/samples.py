"""Training samples without image files, for tests of code that reads only their metadata."""

from pathlib import Path

from ecam.manifests.rows import ManifestRow
from ecam_training.data.dataset import Sample


def create_sample(number, label, patient, fold="", size=(458, 308)):
    """Create a sample. Samples with the same `number` have the same digest, like identical images."""
    row = ManifestRow(f"row {number}", f"{number}.png", Path(str(number)), label, patient, fold)
    return Sample(row, row.name, row.path, size, number.to_bytes(4, "big"), None)
