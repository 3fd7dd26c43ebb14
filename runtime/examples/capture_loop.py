"""Score a video from a capture loop that never blocks on inference.

Usage: python capture_loop.py MODEL SOURCE
"""

import sys

from ecam import Classifier, LiveStream, read_frames

with Classifier(sys.argv[1]) as classifier, LiveStream(classifier) as live_stream:
    for frame in read_frames(sys.argv[2]):  # in an endoscopy processor, this is the capture card's callback
        live_stream.submit(frame.pixels, frame.time_s)
        if result := live_stream.latest():  # None if the latest result is stale
            prediction = result.prediction
            overlay = prediction.overlay(frame.pixels)  # the image to display
            print(result.index, prediction.label or prediction.reason, "ALERT" if result.alert else "")
print(f"{live_stream.dropped} of {live_stream.submitted} frames dropped; events: {live_stream.events}")
