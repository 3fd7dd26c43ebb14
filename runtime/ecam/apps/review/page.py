"""Writing of a review: the HTML page, and the proxy video that it plays."""

import glob
from collections.abc import Callable
from contextlib import closing
from datetime import date
from pathlib import Path
from urllib.parse import quote

from ecam.apps.review.frame_log import convert_to_milliseconds
from ecam.apps.review.scoring import ScoredRecording, score_recording
from ecam.csv_io import FORMULA_PREFIX_PATTERN
from ecam.errors import EcamError
from ecam.file_io import compute_sha256, hash_values, try_compute_fingerprint, validate_output_paths
from ecam.inference.classifier import Classifier
from ecam.inference.worker_pool import WorkerPool
from ecam.media.overlay_files import PROXY_VIDEO_SUFFIX
from ecam.render.pages import render_legend_url, write_page
from ecam.streaming.alerts import Event
from ecam.streaming.stream import Stream

_WEB_DIRECTORY = Path(__file__).with_name("web")
# The scripts are concatenated in this order, and each depends only on earlier ones.
_SCRIPT_NAMES = (
    "common",
    "recording",
    "mark_store",
    "marks_csv",
    "player",
    "playback_controls",
    "timeline",
    "lists",
    "import_export",
    "marking_controls",
    "shortcuts",
)
_PROXY_ID_LENGTH = 12  # hexadecimal digits of the review ID in the proxy video's name
_SAVED_MARKS_SIGNATURE = b'<script id="saved" type="application/json">{"'


def write_review(
    classifier: Classifier,
    model_path: Path,
    video_path: Path,
    output_path: Path,
    *,
    smoothing_s: float = 0.5,
    keep_unassessed: bool = False,
    on_summary_line: Callable[[str], object] | None = None,
) -> list[Event]:
    """Score a recording, and write its review page and proxy video.

    Args:
        classifier: The classifier that scores the frames.
        model_path: The file that `classifier` was loaded from. The page shows its name and digest.
        video_path: The recording.
        output_path: The HTML file to write. The proxy video is written to the same directory, and the proxy video of a
            page that is replaced is deleted.
        smoothing_s: The time constant of score smoothing, in seconds. See `Stream`.
        keep_unassessed: Whether to show the field of a rejected frame unchanged, instead of blurred or black.
        on_summary_line: Called with each line of the summary, after the files have been written.

    Returns:
        The recording's events, in order.

    Raises:
        EcamError: If an output path is also an input, or `output_path` is a page that was saved with marks.
        FrameError: If `video_path` is not a readable file.
        VideoError: If `video_path` is a still image or has no decodable frame. It is also raised for a damaged
            recording, after the review of its readable frames has been written.
    """
    model_digest, card = compute_sha256(model_path), classifier.card
    # The ID prefixes the browser's storage keys and names the proxy video, so that no page shows the marks or the video
    # of another review. Changing how it is computed would make stored marks unreachable.
    review_id = hash_values(
        model_digest, classifier.settings, smoothing_s, video_path.name, try_compute_fingerprint(video_path)
    )
    proxy_path = output_path.with_name(f"{output_path.stem}-{review_id[:_PROXY_ID_LENGTH]}{PROXY_VIDEO_SUFFIX}")
    validate_output_paths([output_path, proxy_path], [model_path, video_path])
    if output_path.exists() and _SAVED_MARKS_SIGNATURE in output_path.read_bytes():
        raise EcamError(f"{output_path} contains saved marks, which would be overwritten; choose another --out")

    with closing(WorkerPool(classifier)) as worker_pool:
        stream = Stream(classifier, smoothing_s=smoothing_s)
        recording = score_recording(stream, worker_pool, video_path, proxy_path, keep_unassessed=keep_unassessed)
    headline = _format_headline(recording)
    write_page(
        _WEB_DIRECTORY / "review.html",
        output_path,
        data={
            "id": review_id,
            "videoName": video_path.name,
            "proxyUrl": quote(proxy_path.name, errors="surrogateescape"),
            "imageSize": list(recording.image_size),
            "classes": card.classes,
            "positiveClasses": card.positive,
            "threshold": classifier.threshold,
            "frames": recording.frame_log.build_page_data(),
            "events": _build_event_data(recording),
            "formulaPattern": FORMULA_PREFIX_PATTERN,
        },
        scripts=[(_WEB_DIRECTORY / f"{name}.js").read_text("utf-8") for name in _SCRIPT_NAMES],
        headline=headline,
        unassessed_summary=recording.frame_log.unassessed_summary,
        legend_url=render_legend_url(),
        # The page must not disclose the video's directory.
        damage_message=recording.damage_error and str(recording.damage_error).replace(str(video_path), video_path.name),
        model_description=(
            f"{model_path.name} ({card.backbone}, SHA-256 {model_digest[:12]}), run by {classifier.backend}"
        ),
        date=date.today().isoformat(),
        notes=card.notes,
        chance_warning=card.training.chance_warning,
    )
    _delete_stale_proxy_videos(output_path, proxy_path, video_path)
    if on_summary_line:
        on_summary_line(f"{headline} {recording.frame_log.unassessed_summary}".strip())
        on_summary_line(f"Wrote {output_path} and its proxy video, {proxy_path.name}.")
    if recording.damage_error:
        raise recording.damage_error
    return recording.events


def _delete_stale_proxy_videos(output_path: Path, proxy_path: Path, video_path: Path) -> None:
    """Delete the proxy videos of earlier pages at `output_path`, unless one is the recording itself."""
    name_pattern = f"{glob.escape(output_path.stem)}-{'[0-9a-f]' * _PROXY_ID_LENGTH}{PROXY_VIDEO_SUFFIX}"
    for path in output_path.parent.glob(name_pattern):
        if not (path.samefile(proxy_path) or path.samefile(video_path)):
            path.unlink()


def _format_headline(recording: ScoredRecording) -> str:
    """Return a headline such as "40 s of 52 s assessed. 4 events in that time."."""
    frame_log, event_count = recording.frame_log, len(recording.events)
    headline = f"{frame_log.assessed_summary}{', of a damaged file' if recording.damage_error else ''}."
    if not frame_log.has_assessed_time:
        return headline
    event_phrase = {0: "No event", 1: "1 event"}.get(event_count, f"{event_count} events")
    is_fully_assessed = not frame_log.unassessed_summary and not recording.damage_error
    return f"{headline} {event_phrase}{'' if is_fully_assessed else ' in that time'}."


def _build_event_data(recording: ScoredRecording) -> list[dict[str, object]]:
    """Return the events as the JSON objects that web/recording.js reads, with times in milliseconds."""
    return [
        {
            "start": convert_to_milliseconds(event.start_s),
            "lastFrameTime": convert_to_milliseconds(event.end_s),
            "peakTime": convert_to_milliseconds(event.peak_s),
            "score": peak_frame.score,
            "label": peak_frame.label,
            "thumbnailUrl": peak_frame.thumbnail_url,
            "stillUrl": peak_frame.still_url,
        }
        for event, peak_frame in zip(recording.events, recording.peak_frames, strict=True)
    ]
