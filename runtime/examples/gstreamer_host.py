"""Score NV12 buffers from a GStreamer pipeline without copying or converting them.

Usage: python gstreamer_host.py MODEL 'v4l2src ! videoconvert'
"""

import ctypes
import sys

import gi
import numpy as np

# Load libgcc_s before GStreamer. Otherwise GStreamer's libunwind replaces only some of the C++ unwinding symbols, and
# the process aborts at OpenVINO's first exception.
ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)
gi.require_versions({"Gst": "1.0", "GstApp": "1.0", "GstVideo": "1.0"})

from gi.repository import Gst, GstApp, GstVideo  # noqa: E402, F401 (importing GstApp adds the appsink's methods)

from ecam import Classifier, Stream, Yuv  # noqa: E402


def get_pixel_order(video_info: GstVideo.VideoInfo) -> Yuv:
    """Return ecam's `order` for NV12 with the color matrix and range of `video_info`."""
    matrices = {GstVideo.VideoColorMatrix.BT601: "bt601", GstVideo.VideoColorMatrix.BT709: "bt709"}
    is_full_range = video_info.colorimetry.range == GstVideo.VideoColorRange(1)  # 0 to 255
    return Yuv("nv12", matrices[video_info.colorimetry.matrix], full_range=is_full_range)  # type: ignore[arg-type]


def wrap_nv12_buffer(data: bytes, video_info: GstVideo.VideoInfo) -> np.ndarray:
    """Return a view of `data` with shape (height * 3 / 2, width), without the row padding that `video_info` gives."""
    # The appsink accepts only the default memory layout of its caps, in which the two planes are consecutive.
    return np.frombuffer(data, np.uint8).reshape(-1, video_info.stride[0])[:, : video_info.width]


Gst.init(None)
# For a live source, add drop=true to the appsink, so that only the newest frame is scored.
pipeline = Gst.parse_launch(f"{sys.argv[2]} ! video/x-raw,format=NV12 ! appsink name=sink max-buffers=1 sync=false")
sink, bus = pipeline.get_by_name("sink"), pipeline.get_bus()
with Classifier(sys.argv[1]) as classifier:
    stream = Stream(classifier, live=True)
    pipeline.set_state(Gst.State.PLAYING)
    try:
        while not (error_message := bus.pop_filtered(Gst.MessageType.ERROR)):
            if sample := sink.try_pull_sample(Gst.SECOND // 10):
                buffer, video_info = sample.get_buffer(), GstVideo.VideoInfo.new_from_caps(sample.get_caps())
                _, map_info = buffer.map(Gst.MapFlags.READ)
                time_s = buffer.pts / Gst.SECOND
                result = stream.push(wrap_nv12_buffer(map_info.data, video_info), time_s, get_pixel_order(video_info))
                buffer.unmap(map_info)
                prediction, alert_text = result.prediction, "ALERT" if result.alert else ""
                print(result.index, prediction.score, prediction.label or prediction.reason, alert_text)
            elif sink.is_eos() and pipeline.get_state(0).state == Gst.State.PLAYING:
                break
    finally:
        pipeline.set_state(Gst.State.NULL)
if error_message:
    sys.exit(f"the pipeline failed: {error_message.parse_error()[0].message}")
