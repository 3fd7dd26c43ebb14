"""Run ecam as a Holoscan operator, in an application that replays a file.

Usage: python holoscan_host.py MODEL SOURCE
"""

import sys
import time
from typing import Any

import numpy as np
from holoscan.conditions import BooleanCondition
from holoscan.core import Application, MetadataPolicy, Operator, OperatorSpec

from ecam import Classifier, Stream, Yuv, read_frames


class EcamOp(Operator):
    """An operator that scores each frame that it receives.

    The input port `frame` takes a message with one tensor, in host or GPU memory. The output port `result` emits an
    `ecam.Result`, and `overlay` emits the frame with its heatmap, as a host tensor.

    Args:
        fragment: The application or fragment that contains the operator.
        *conditions: Holoscan scheduling conditions.
        model: The path of the model file.
        order: The frames' pixel format, as for `Classifier.predict`.
        **options: Passed to `holoscan.core.Operator`, such as `name`.
    """

    def __init__(self, fragment: Any, *conditions: Any, model: str, order: str | Yuv = "rgb", **options: Any) -> None:
        self._model, self._order = model, order
        super().__init__(fragment, *conditions, **options)

    def setup(self, spec: OperatorSpec) -> None:
        """Declare the ports in `spec`."""
        spec.input("frame")
        spec.output("result")
        spec.output("overlay")

    def start(self) -> None:
        """Load the model."""
        self._classifier, self._start_time_s = Classifier(self._model), time.monotonic()
        self._stream = Stream(self._classifier, live=True)

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        """Score one frame from `op_input`, and emit its result and its overlay to `op_output`."""
        (frame,) = op_input.receive("frame").values()
        # A Holoscan tensor does not specify the CUDA stream that writes it, but its message does.
        cuda_stream = op_input.receive_cuda_stream("frame") if hasattr(frame, "__cuda_array_interface__") else None
        time_s = self.metadata.get("time_s", time.monotonic() - self._start_time_s)
        result = self._stream.push(frame, time_s, self._order, stream=cuda_stream)
        op_output.emit(result, "result")
        op_output.emit({"overlay": result.prediction.overlay(frame, self._order)}, "overlay")

    def stop(self) -> None:
        """Release the model."""
        self._classifier.close()


class ReplayOp(Operator):
    """An operator that emits the frames of a file. In an endoscopy processor, use the capture card's operator.

    Args:
        fragment: The application or fragment that contains the operator.
        source: The path of the video or image file.
        **options: Passed to `holoscan.core.Operator`, such as `name`.
    """

    def __init__(self, fragment: Any, source: str, **options: Any) -> None:
        self._frames, self._tick_condition = read_frames(source), BooleanCondition(fragment)
        super().__init__(fragment, self._tick_condition, **options)

    def setup(self, spec: OperatorSpec) -> None:
        """Declare the port in `spec`."""
        spec.output("frame")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        """Emit the next frame to `op_output`, or stop the operator at the end of the file."""
        if (frame := next(self._frames, None)) is None:
            self._tick_condition.disable_tick()
            return
        self.metadata["time_s"] = frame.time_s or 0.0
        op_output.emit({"frame": np.array(frame.pixels)}, "frame")


class PrintResultOp(Operator):
    """An operator that prints each result. In an endoscopy processor, send the overlay to Holoviz instead."""

    def setup(self, spec: OperatorSpec) -> None:
        """Declare the ports in `spec`."""
        spec.input("result")
        spec.input("overlay")
        self.metadata_policy = MetadataPolicy.UPDATE  # both messages have the metadata key `time_s`

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        """Print one line for the result and the overlay from `op_input`."""
        result, overlay = op_input.receive("result"), op_input.receive("overlay")["overlay"]
        prediction, alert_text = result.prediction, "ALERT" if result.alert else ""
        print(result.index, prediction.score, prediction.label or prediction.reason, overlay.shape, alert_text)


class ReplayApplication(Application):
    """An application that replays a file through `EcamOp` and prints the results."""

    def compose(self) -> None:
        """Create and connect the operators."""
        ecam = EcamOp(self, model=sys.argv[1], name="ecam")
        self.add_flow(ReplayOp(self, sys.argv[2], name="replay"), ecam)
        self.add_flow(ecam, PrintResultOp(self, name="report"), {("result", "result"), ("overlay", "overlay")})


if __name__ == "__main__":
    ReplayApplication().run()
