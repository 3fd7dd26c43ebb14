"""Every backend of a device gives the results of the reference pipeline on the CPU.

Each test runs on `cpu` everywhere, which checks its inputs and expectations, and on `cuda` under `make gpu-check`.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageFilter

from ecam import Classifier
from ecam.imaging.gpu_arrays import to_numpy
from ecam.imaging.synthetic import compose_screen
from ecam.model.parity import TOLERANCES
from harness.deployments import Deployments
from helpers.support import REPOSITORY_ROOT, run_python

CUDA_MARKS = pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch detects no GPU")


@pytest.fixture(
    scope="module", params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=CUDA_MARKS)]
)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def classifiers(weights_path, device):
    """A classifier for each backend and precision that runs on `device`."""
    with ExitStack() as stack:
        open_classifiers = list(map(stack.enter_context, Deployments(weights_path).open_classifiers(device)))
        assert open_classifiers
        yield open_classifiers


@pytest.fixture(scope="module")
def cpu_classifier(weights_path):
    with Classifier(weights_path, device="cpu", distance_limit=np.inf) as classifier:
        yield classifier


def test_threads_and_batches_match_the_cpu(classifiers, cpu_classifier, frame):
    frames = [frame, frame[:, :300], compose_screen(frame, corner=0.2), compose_screen(frame, (3840, 2160), 0.2)]
    expected_predictions = cpu_classifier.predict_batch(frames)
    for classifier in classifiers:
        tolerance = TOLERANCES[classifier.precision]
        with ThreadPoolExecutor(4) as pool:
            predictions = [*pool.map(classifier.predict, frames * 10), *classifier.predict_batch(frames * 2)]
        for actual, expected in zip(predictions, expected_predictions * 12, strict=True):
            assert actual.score == pytest.approx(expected.score, abs=tolerance.score), classifier.backend
            assert actual.distance == pytest.approx(expected.distance, rel=0.02), classifier.backend
            np.testing.assert_allclose(actual.heatmap, expected.heatmap, atol=tolerance.heatmap)


def test_rejection_reasons_match_the_cpu(classifiers, cpu_classifier, frame):
    noise = np.random.default_rng(0).integers(0, 256, frame.shape, np.uint8)
    blurred = np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(12)))
    frames = [frame // 8, frame // 16 + 239, noise, blurred, frame]
    frames += [compose_screen(pixels, corner=0.2) for pixels in frames]
    expected = [prediction.reason for prediction in cpu_classifier.predict_batch(frames)]
    assert expected == [
        "too dark",
        "no tissue in view",
        "no signal",
        "blurred",
        None,
        "too dark",
        "washed out",
        "no signal",
        "blurred",
        None,
    ]
    for classifier in classifiers:
        assert [classifier.predict(pixels).reason for pixels in frames] == expected, classifier.backend


def test_full_batch_matches_single_frame_results(classifiers, frame):
    frames = [np.roll(frame, 20 * index, 1) for index in range(16)]
    for classifier in classifiers:
        expected = [classifier.predict(pixels).score for pixels in frames]
        actual = [prediction.score for prediction in classifier.predict_batch(frames)]
        assert actual == pytest.approx(expected, abs=TOLERANCES[classifier.precision].score)


def test_device_frames_match_host_frames(classifiers, device, frame):
    is_gpu, screen = device == "cuda", compose_screen(frame, corner=0.2)
    xp, heatmap = (pytest.importorskip("cupy"), "device") if is_gpu else (np, True)
    inputs = (xp.asarray(screen), "rgb"), (torch.tensor(screen[..., [2, 1, 0, 0]], device=device), "bgra")
    for classifier in classifiers:
        expected = classifier.predict(screen)
        for array, order in inputs:
            actual = classifier.predict(array, order, heatmap=heatmap)
            classifier.predict(frame, heatmap=heatmap)  # must not overwrite `actual`
            assert (actual.field, actual.score) == (expected.field, pytest.approx(expected.score, abs=1e-5))
            assert isinstance(actual.heatmap, xp.ndarray)
            np.testing.assert_allclose(to_numpy(actual.heatmap), expected.heatmap, atol=1e-5)
            assert np.array_equal(to_numpy(actual.overlay(array, order, device=is_gpu)), actual.overlay(array, order))


def test_predict_waits_for_the_producer_stream(classifiers, device, frame):
    if is_gpu := device == "cuda":
        pytest.importorskip("cupy")
    source = torch.tensor(frame, device=device)
    destination, expected = torch.zeros_like(source), classifiers[0].predict(source).score
    with torch.cuda.stream(torch.cuda.Stream()) if is_gpu else nullcontext():
        if is_gpu:
            torch.cuda._sleep(500_000_000)  # in clock cycles; delays the copy below
        assert classifiers[0].predict(destination.copy_(source)).score == pytest.approx(expected, abs=1e-5)


def test_close_releases_device_memory(weights_path, device, frame):
    used_bytes = []
    for _ in range(12):
        with Classifier(weights_path, device=device) as classifier:
            classifier.predict(frame)
        used_bytes.append(-torch.cuda.mem_get_info()[0] if device == "cuda" else psutil.Process().memory_info().rss)
    assert used_bytes[-1] - used_bytes[2] < 32 << 20


@pytest.mark.parametrize(("example", "gpu_package"), [("pytorch_host.py", "cupy"), ("pycuda_host.py", "pycuda")])
def test_host_example_prints_a_label(example, gpu_package, device, weights_path, frame, tmp_path):
    if device == "cuda":
        pytest.importorskip(gpu_package)
    elif gpu_package == "pycuda":
        pytest.skip("the PyCUDA example runs only on a GPU")
    Image.fromarray(frame).save(tmp_path / "frame.png")
    stdout = run_python(REPOSITORY_ROOT / "runtime/examples" / example, weights_path, tmp_path / "frame.png").stdout
    assert stdout.startswith(("benign", "malignant"))
