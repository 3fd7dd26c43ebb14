import pytest
from PIL import Image

from ecam.imaging.synthetic import compose_screen
from helpers.support import write_video


@pytest.fixture
def input_directory(frame, tmp_path):
    """Three images, one of them without tissue, and a video of 25 frames whose last 5 are dark."""
    directory = tmp_path / "in"
    screen = compose_screen(frame, (640, 360), 0.2)
    for name, pixels in {"a/x.png": screen, "b/x.png": frame[::-1], "black.png": screen * (screen > 250)}.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    write_video(directory / "clip.mp4", [screen] * 20 + [screen // 30] * 5)
    return directory
