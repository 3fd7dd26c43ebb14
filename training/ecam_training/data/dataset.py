"""Loading of a dataset as a list of samples, and summaries of such a list.

Every file is decoded once when the dataset is opened, so that all problems are reported before training starts.
Pixels are then read again on demand.
"""

import hashlib
import json
import math
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from ecam.array_types import Mask, Pixels, Size
from ecam.errors import EcamError, is_disk_full
from ecam.file_io import compute_fingerprint
from ecam.imaging.field_detection.detector import detect_frame_field
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Field, get_crop_geometry
from ecam.imaging.preprocessing import PreprocessedFrame, preprocess_frame
from ecam.log import logger
from ecam.manifests.errors import DataError, DataProblem
from ecam.manifests.listing import read_listing
from ecam.manifests.rows import ManifestOptions, ManifestRow
from ecam.media.directory_scan import format_file_counts
from ecam.media.images import read_mask
from ecam.media.sources import read_frames
from ecam.model.model_card import ClassCounts
from ecam.streaming.tracker import FieldTracker
from ecam_training.data.spool import FrameSpool, SpooledFrame

_VIDEO_SAMPLING_INTERVAL_S = 0.5
_PAPER_WORKING_HEIGHT = 308
_MIN_FULL_FRAME_HEIGHT = 200  # pixels; smaller images are treated as patches


@dataclass(frozen=True, slots=True)
class Sample:
    """One labeled frame. It holds no pixels, so memory use barely grows with the dataset.

    Attributes:
        row: The manifest row that lists the frame.
        name: The row's name, with the suffix `#t=SECONDS` for a video frame or `#page=N` after a file's first page.
        source: The image file, or the spooled copy of a video frame or page.
        size: The frame's width and height, in pixels.
        digest: The first 16 bytes of the SHA-256 of the pixels.
        field: The field of view, or None if the frame shows only border.
        recording_name: The name of the video or multi-page file that contains the frame; empty for a single image.
    """

    row: ManifestRow
    name: str
    source: Path | SpooledFrame
    size: Size
    digest: bytes
    field: Field | None
    recording_name: str = ""

    @property
    def group(self) -> str:
        """The ID of the unit that a split must not divide: the patient if known, else the recording, else the image."""
        return self.row.patient or self.recording_name or self.digest.hex()

    @property
    def pixels_id(self) -> str:
        """`digest` as text for CSV files. It starts with a letter, so that no spreadsheet parses it as a number."""
        return f"x{self.digest.hex()}"

    def read_pixels(self) -> Pixels:
        """Decode the uncropped frame to (H, W, 3) RGB."""
        if isinstance(self.source, SpooledFrame):
            return self.source.read_pixels()
        return next(read_frames(self.source)).pixels

    def preprocess(self, working_height: int | None) -> PreprocessedFrame:
        """Decode the frame and preprocess it as the runtime does.

        Args:
            working_height: The height to scale the field of view to, in pixels. None keeps its scale.

        Returns:
            The network's input and its geometry. Without a `field`, the whole frame counts as tissue.
        """
        field = self.field or Field.rectangle(0, 0, *self.size)
        return preprocess_frame(Frame(self.read_pixels()), get_crop_geometry(field, self.size, working_height))

    def read_lesion_mask(self) -> Mask | None:
        """Read the (H, W) lesion mask of the uncropped frame, or return None if the row has no mask."""
        return None if self.row.mask is None else read_mask(self.row.mask)


@contextmanager
def open_dataset(
    data: Path | Sequence[Path],
    excluded_boxes: Sequence[tuple[int, int, int, int]] = (),
    manifest_options: ManifestOptions = ManifestOptions(),
    *,
    is_quiet: bool = False,
) -> Iterator[list[Sample]]:
    """Open a dataset, and check that every file in it can be decoded.

    Args:
        data: One or more manifests, class directories or marks files.
        excluded_boxes: The x, y, width and height of areas to remove from every field of view, in frame pixels.
        manifest_options: How to parse the manifests.
        is_quiet: True suppresses the log messages: manifest warnings, such as a guessed encoding, and the file counts
            on exit.

    Yields:
        One sample per image or page, and one per 0.5 s of video. They can be read until the context exits.

    Raises:
        DataError: If any row or file is invalid, listing all of them, or if the temporary directory is full.
    """
    sources = [data] if isinstance(data, Path) else data
    listing = read_listing(sources, manifest_options)
    if not is_quiet:
        for warning in listing.warnings:
            logger.warning("%s", warning)
    with closing(FrameSpool()) as spool:
        samples: list[Sample] = []
        problems, read_paths, failed_paths = list(listing.problems), set(), set()
        for row in tqdm(listing.rows, "checking files", disable=None, leave=False):
            try:
                samples += _read_row_samples(row, spool, excluded_boxes)
                read_paths.add(row.path)
            except (EcamError, OSError, ValueError) as error:
                if is_disk_full(error):
                    raise DataError(
                        f"not enough disk space for video frames in {tempfile.gettempdir()}; "
                        "set TMPDIR to another directory"
                    ) from error
                problems.append(DataProblem(row.location, str(error), (row.path, row.path.absolute(), row.mask)))
                failed_paths.add(row.path)
        try:
            if problems:
                raise DataError.from_problems(sources, problems)
            yield _assign_recording_names(samples)
        finally:
            if not is_quiet:
                read_count = len(read_paths - failed_paths)
                logger.info("%s", format_file_counts(read_count, len(failed_paths), listing.skipped_counts))


def _read_row_samples(
    row: ManifestRow, spool: FrameSpool, excluded_boxes: Sequence[tuple[int, int, int, int]]
) -> list[Sample]:
    """Decode one row's file. Frames that cannot be reopened by the path alone are appended to `spool`."""
    samples, tracker, next_sample_time_s = [], FieldTracker(), 0.0
    mask_size = row.mask and read_mask(row.mask).shape[::-1]
    for decoded in read_frames(row.path, row.start_s, row.end_s):
        if decoded.time_s is not None and decoded.time_s < next_sample_time_s:
            continue
        frame = Frame(decoded.pixels)
        if mask_size and mask_size != frame.size:
            raise DataError(
                "the mask {} must have the size of its frame, {}x{}, got {}x{}".format(
                    row.mask, *frame.size, *mask_size
                )
            )
        if decoded.time_s is None:
            field = detect_frame_field(frame)
            name_suffix = f"#page={decoded.index + 1}" if decoded.index else ""
        else:
            field = tracker.update(frame, decoded.time_s)
            name_suffix = f"#t={decoded.time_s:.3f}"
            next_sample_time_s = decoded.time_s + _VIDEO_SAMPLING_INTERVAL_S - 1e-6
        source = spool.append_frame(decoded.pixels) if name_suffix else row.path
        digest = hashlib.sha256(decoded.pixels.tobytes()).digest()[:16]
        field = field and field.exclude_boxes(excluded_boxes)
        samples.append(Sample(row, row.name + name_suffix, source, frame.size, digest, field))
    if not samples:
        raise DataError(f"{row.path} has no frame between `start_s` and `end_s`")
    return samples


def _assign_recording_names(samples: list[Sample]) -> list[Sample]:
    """Set `recording_name` by file content, so that copies, links and other spellings of a path get the same name."""
    paths = {sample.row.path for sample in samples if isinstance(sample.source, SpooledFrame)}
    fingerprints = {path: compute_fingerprint(path) for path in paths}
    name_by_fingerprint: dict[str, str] = {}
    for name, path in sorted({(sample.row.name, sample.row.path) for sample in samples if sample.row.path in paths}):
        name_by_fingerprint.setdefault(fingerprints[path], name)
    return [
        replace(sample, recording_name=name_by_fingerprint[fingerprints[sample.row.path]])
        if sample.row.path in paths
        else sample
        for sample in samples
    ]


def select_working_height(samples: Sequence[Sample]) -> int | None:
    """Return the paper's height of 308, or None (no scaling) if `samples` are patches: under 200 pixels high."""
    median_height = statistics.median(sample.size[1] for sample in samples)
    return None if median_height < _MIN_FULL_FRAME_HEIGHT else _PAPER_WORKING_HEIGHT


def subsample(samples: Sequence[Sample], max_count: int) -> list[Sample]:
    """Select a subset at a regular stride within each class.

    Args:
        samples: The samples to select from.
        max_count: The approximate upper limit of the result's length, divided equally among the classes.

    Returns:
        The selected samples, sorted by digest.
    """
    labels = {sample.row.label for sample in samples}
    selected: list[Sample] = []
    for label in labels:
        class_samples = [sample for sample in samples if sample.row.label == label]
        selected += class_samples[:: math.ceil(len(class_samples) * len(labels) / max_count)]
    return sorted(selected, key=lambda sample: sample.digest)


def count_samples_by_class(samples: Sequence[Sample]) -> ClassCounts:
    """Count each class's frames in `samples` and, if they have patient IDs, its patients."""
    frame_counts = Counter(sample.row.label for sample in samples)
    label_patient_pairs = {(sample.row.label, sample.row.patient) for sample in samples}
    patient_counts = Counter(label for label, patient in label_patient_pairs if patient)
    return {
        label: {"frames": frame_counts[label]} | ({"patients": patient_counts[label]} if patient_counts else {})
        for label in sorted(frame_counts)
    }


def describe_group_unit(samples: Sequence[Sample]) -> str:
    """Return the noun that messages use for the groups of `samples`, such as "patient(s)"."""
    return "patient(s)" if samples[0].row.patient else "image(s) or video(s)"


def hash_dataset(samples: Sequence[Sample]) -> str:
    """Return a hex SHA-256 of the pixels, labels, groups, folds and splits of `samples`, regardless of their order."""
    records = []
    for sample in samples:
        row = sample.row
        records.append((sample.digest.hex(), row.label, sample.group, row.fold, *([row.split] if row.split else [])))
    return hashlib.sha256(json.dumps(sorted(records)).encode()).hexdigest()


def find_dataset_warnings(samples: Sequence[Sample]) -> list[str]:
    """Return one sentence for each property of `samples` that could inflate the metrics measured on them."""
    warnings = []
    if not samples[0].row.patient:
        warnings.append("No patient ids were given, so one patient may be on both sides: the scores may be inflated.")
    if frame_size_warning := _find_frame_size_warning(samples):
        warnings.append(frame_size_warning)
    return warnings


def _find_frame_size_warning(samples: Sequence[Sample]) -> str | None:
    """Return a warning if a large subset that is defined by frame size has a single label."""
    samples_by_size: dict[Size, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_size[sample.size].append(sample)
    if len(samples_by_size) < 2 or len({sample.row.label for sample in samples}) < 2:
        return None
    modal_size = max(samples_by_size, key=lambda size: len(samples_by_size[size]))
    subsets = {
        "that are not {}x{}".format(*modal_size): [sample for sample in samples if sample.size != modal_size],
        **{f"that are {width}x{height}": subset for (width, height), subset in samples_by_size.items()},
    }
    for description, subset in subsets.items():
        labels = {sample.row.label for sample in subset}
        if len(labels) == 1 and len(subset) >= max(10, len(samples) / 20):
            return f"Frame size alone predicts the label: all {len(subset)} frames {description} are {labels.pop()}."
    return None
