"""The Holoscan and GStreamer examples, run in the real frameworks, which `make test-hosts` installs."""

import importlib.util
import os

import numpy as np
import pytest

from ecam import Classifier, Stream, Yuv, read_frames
from ecam.imaging.synthetic import compose_screen
from harness.yuv import convert_to_yuv
from helpers.support import REPOSITORY_ROOT, run_python, write_video

pytestmark = pytest.mark.slow


def run_example(file_name, required_module, *arguments, **options):
    """Run an example. If `required_module` is not installed, skip the test, unless ECAM_HOSTS is set."""
    if not importlib.util.find_spec(required_module) and "ECAM_HOSTS" not in os.environ:
        pytest.skip(f"{required_module} is not installed")
    return run_python(REPOSITORY_ROOT / "runtime/examples" / file_name, *arguments, **options)


def parse_scores(stdout):
    """Return the second column of each line, which is None for a rejected frame."""
    score_texts = [line.split()[1] for line in stdout.splitlines()]
    return [None if text == "None" else float(text) for text in score_texts]


def create_screens(frame, size):
    """Return four screens, of which the third is too dark."""
    return [compose_screen(pixels, size, 0.2) for pixels in (frame, frame[::-1], frame // 20, frame[:, ::-1])]


def compute_expected_scores(model, frames, order="rgb"):
    with Classifier(model) as classifier:
        stream = Stream(classifier)
        scores = [stream.push(pixels, index / 25, order).prediction.score for index, pixels in enumerate(frames)]
    assert [score is None for score in scores] == [False, False, True, False]
    return scores


def test_holoscan_example_matches_python_scores_and_emits_overlays(model, frame, tmp_path):
    video_path = write_video(tmp_path / "case.mp4", create_screens(frame, (1280, 720)))
    stdout = run_example("holoscan_host.py", "holoscan", model, video_path).stdout
    expected_scores = compute_expected_scores(model, [decoded.pixels for decoded in read_frames(video_path)])
    assert parse_scores(stdout) == pytest.approx(expected_scores, abs=1e-4)
    assert stdout.count("(720, 1280, 3)") == 4
    assert "too dark" in stdout


@pytest.mark.parametrize(
    ("size", "colorimetry", "matrix", "is_full_range"),
    [((1920, 1080), "bt709", "bt709", False), ((1282, 720), "1:4:0:0", "bt601", True)],
    ids=["unpadded rows", "padded rows"],
)
def test_gstreamer_example_matches_python_scores_for_nv12(
    model, frame, tmp_path, size, colorimetry, matrix, is_full_range
):
    screens = create_screens(frame, size)
    nv12_frames = [convert_to_yuv(screen, "nv12", matrix, full_range=is_full_range) for screen in screens]
    padded_frames = [np.pad(pixels, ((0, 0), (0, -size[0] % 4))) for pixels in nv12_frames]
    (tmp_path / "case.nv12").write_bytes(np.stack(padded_frames).tobytes())
    parser = "rawvideoparse format=nv12 width={} height={} framerate=25/1".format(*size)
    source = f"filesrc location={tmp_path}/case.nv12 ! {parser} colorimetry={colorimetry}"
    scores = parse_scores(run_example("gstreamer_host.py", "gi", model, source).stdout)
    order = Yuv("nv12", matrix, full_range=is_full_range)
    assert scores == pytest.approx(compute_expected_scores(model, nv12_frames, order), abs=1e-4)
    assert scores == pytest.approx(compute_expected_scores(model, screens), abs=0.02)


def test_gstreamer_example_exits_with_an_error_if_the_pipeline_fails(model, tmp_path):
    source = f"filesrc location={tmp_path}/none ! rawvideoparse format=nv12"
    process = run_example("gstreamer_host.py", "gi", model, source, check=False)
    assert process.returncode == 1
    assert "the pipeline failed" in process.stderr
    assert not process.stdout
