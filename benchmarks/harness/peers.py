"""The deployments that ecam's latency is compared with: the same weights without ecam's graph optimizations.

Each of these peers uses its library's fastest settings. Like ecam, it takes a uint8 frame in host memory, and returns
logits and a full-size heatmap in host memory. The backbone is also timed alone, as a lower bound.
"""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ecam.array_types import Mask, Pixels
from ecam.errors import BackendError
from ecam.file_io import write_bytes
from ecam.model.model_card import Calibration
from ecam.model.tensor_names import FRAMES, HEATMAP, LOGITS
from ecam.optional_imports import import_optional
from ecam_export.engine.builder import build_plan
from ecam_export.fusion.network import FusedNetwork, fuse_network
from ecam_export.onnx.precision import convert_to_fp16
from ecam_export.onnx.write import trace_module
from ecam_training.model import int8, weights
from ecam_training.model.network import EcamNetwork, compute_heatmap
from harness.local_gpu import select_local_builder

InferenceCall = Callable[[], object]
"""Runs one deployment on one frame."""
CallFactory = Callable[[Pixels], InferenceCall]
"""Prepares a deployment for one (H, W, 3) frame. Raises `BackendError` if the deployment cannot run on this machine."""
_GraphName = Literal["unoptimized", "backbone"]


class UnoptimizedModel(nn.Module):
    """The paper's forward pass, restricted to what the logits and the heatmap need.

    Args:
        network: The trained network.
        positive_mask: Shape (K,): True for the positive classes.
    """

    def __init__(self, network: EcamNetwork, positive_mask: Mask) -> None:
        super().__init__()
        self.network = network
        self.positive_mask = nn.Buffer(torch.tensor(positive_mask, dtype=torch.float32))
        self._single_positive_index = int(positive_mask.argmax()) if positive_mask.sum() == 1 else None

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the (N, K) logits and the uncalibrated (N, H, W) heatmaps of (N, H, W, 3) `frames`."""
        logit_maps = self.network.fuse(torch.cat(self.network.compute_ecams(frames), 1)).float()
        if self._single_positive_index is None:
            heatmaps = compute_heatmap(logit_maps, Calibration(), self.positive_mask)
        else:
            heatmaps = logit_maps.softmax(1)[:, self._single_positive_index]
        return logit_maps.mean((2, 3)), heatmaps


class BackboneOnly(nn.Module):
    """The backbone and the 1x1 convolutions, which every deployment must run.

    Args:
        fused_network: The optimized network to take them from.
    """

    def __init__(self, fused_network: FusedNetwork) -> None:
        super().__init__()
        self.fused_network = fused_network

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        """Compute each scale's (N, K, h, w) logits for (N, H, W, 3) `frames`."""
        return tuple(self.fused_network.compute_scale_logits(frames))


class PooledClassifier(nn.Module):
    """A conventional classifier on the same backbone: global average pooling of the last features, and a linear layer.

    Args:
        network: The trained network, which is copied.

    Attributes:
        target_layer: An identity on the last feature map, to which Grad-CAM attaches its hooks.
    """

    def __init__(self, network: EcamNetwork) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(requires_grad=True)
        self.target_layer = nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        """Compute the (N, K) logits of (N, 3, H, W) `pixels`."""
        features = self.target_layer(self.network.extract_features(pixels.permute(0, 2, 3, 1))[-1])
        logits: Tensor = self.network.scales[-1].classify(features.mean((2, 3), keepdim=True))
        return logits.flatten(1)


def create_grad_cam(network: EcamNetwork, class_index: int) -> Callable[[Pixels], np.ndarray]:
    """Set up pytorch-grad-cam on a network's last feature map.

    Args:
        network: The trained network.
        class_index: The class to explain.

    Returns:
        A function from an (H, W, 3) frame to its (H, W) heatmap.

    Raises:
        BackendError: If the `peers` extra is not installed.
    """
    library = import_optional("pytorch_grad_cam", "peers")
    model = PooledClassifier(network).eval()
    grad_cam = library.GradCAM(model, [model.target_layer])
    targets = [lambda logits: logits[class_index] - logits.mean()]
    return lambda frame: grad_cam(torch.tensor(frame)[None].permute(0, 3, 1, 2).float(), targets)[0]


class Peers:
    """The peer deployments of one model.

    Args:
        weights_path: The model's weights.
        cache_directory: Where the peers' ONNX files are kept.
    """

    def __init__(self, weights_path: Path, cache_directory: Path) -> None:
        self._network, self._card = weights.load_model(weights_path)
        int8.detach_quantizers(self._network)  # an unoptimized deployment runs INT8 weights in floating point too
        self._unoptimized_model = UnoptimizedModel(self._network, self._card.positive_mask).eval()
        self._cache_directory = cache_directory

    def get_call_factories(self, device_type: str, *, include_slow: bool = False) -> dict[str, CallFactory]:
        """List the peers for one type of device.

        Args:
            device_type: "cpu" or "cuda".
            include_slow: Whether to add `torch.compile` and pytorch-grad-cam on the CPU.

        Returns:
            The factories, by names of the form "GRAPH LIBRARY DEVICE PRECISION".
        """
        if device_type == "cuda":
            return {
                "unoptimized torch cuda fp16": partial(self._create_torch_call, "cuda", None),
                "unoptimized torch.compile cuda fp16": partial(self._create_torch_call, "cuda", "reduce-overhead"),
                "unoptimized tensorrt cuda fp16": self._create_tensorrt_call,
            }
        factories: dict[str, CallFactory] = {}
        graph_names: tuple[_GraphName, ...] = "unoptimized", "backbone"
        for name in graph_names:
            for precision in ("bf16", "fp32"):
                factories[f"{name} openvino cpu {precision}"] = partial(self._create_openvino_call, name, precision)
            factories[f"{name} onnxruntime cpu fp32"] = partial(self._create_onnxruntime_call, name)
        factories["unoptimized torch cpu fp32"] = partial(self._create_torch_call, "cpu", None)
        if include_slow:
            factories["unoptimized torch.compile cpu fp32"] = partial(self._create_torch_call, "cpu", "default")
            factories["grad-cam torch cpu fp32"] = lambda frame: partial(self._grad_cam, frame)
        return factories

    @cached_property
    def _grad_cam(self) -> Callable[[Pixels], np.ndarray]:
        return create_grad_cam(self._network, int(self._card.positive_mask.argmax()))

    def _export_onnx(self, graph_name: _GraphName) -> Path:
        """Return the graph's ONNX file, and trace it if it is not cached."""
        path = self._cache_directory / f"{graph_name}.onnx"
        if path.exists():
            return path
        module: nn.Module
        output_names: tuple[str, ...]
        if graph_name == "unoptimized":
            module, output_names = self._unoptimized_model, (LOGITS, HEATMAP)
        else:
            module = BackboneOnly(fuse_network(self._network, self._card))
            output_names = tuple(f"scale_logits{index}" for index in range(len(self._network.scales)))
        model = trace_module(module.eval(), torch.zeros(2, 96, 160, 3, dtype=torch.uint8), output_names, (0, 1, 2))
        write_bytes(path, model.SerializeToString())
        return path

    def _create_openvino_call(self, graph_name: _GraphName, precision: str, frame: Pixels) -> InferenceCall:
        core = import_optional("openvino", "cpu").Core()
        if precision.upper() not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise BackendError(f"this CPU does not support {precision}")
        model = core.read_model(self._export_onnx(graph_name))
        model.reshape([1, *frame.shape])
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision.replace("fp", "f")}
        request = core.compile_model(model, "CPU", config).create_infer_request()
        return partial(request.infer, frame[None], share_inputs=True, share_outputs=True)

    def _create_onnxruntime_call(self, graph_name: _GraphName, frame: Pixels) -> InferenceCall:
        ort = import_optional("onnxruntime", "cpu")
        session_options = ort.SessionOptions()
        for axis_name, length in zip(("batch", "height", "width"), (1, *frame.shape[:2]), strict=True):
            session_options.add_free_dimension_override_by_name(axis_name, length)
        session = ort.InferenceSession(self._export_onnx(graph_name), session_options, ["CPUExecutionProvider"])
        return partial(session.run, None, {FRAMES: frame[None]})

    def _create_torch_call(self, device_type: str, compile_mode: str | None, frame: Pixels) -> InferenceCall:
        is_cuda = device_type == "cuda"
        if is_cuda:
            _require_torch_gpu()
        model: Any = copy.deepcopy(self._unoptimized_model)  # PyTorch's annotations of `to` lack `memory_format`
        model.to(device_type, torch.float16 if is_cuda else torch.float32, memory_format=torch.channels_last)
        if compile_mode:
            model = torch.compile(model, dynamic=False, mode=compile_mode)
        host_frames = torch.tensor(frame[None])
        if is_cuda:  # `torch.tensor` rejects `pin_memory=True` for a NumPy array
            host_frames = host_frames.pin_memory()

        @torch.no_grad()
        def run_inference() -> object:
            return [output.cpu().numpy() for output in model(host_frames.to(device_type, non_blocking=True))]

        return run_inference

    def _create_tensorrt_call(self, frame: Pixels) -> InferenceCall:
        _require_torch_gpu()
        builder = select_local_builder()
        model = convert_to_fp16(onnx.load(self._export_onnx("unoptimized")))
        plan = build_plan(model, [{FRAMES: (1, *frame.shape)}] * 3, builder)
        polygraphy = import_optional("polygraphy.backend.trt", "tensorrt")
        runner = polygraphy.TrtRunner(polygraphy.engine_from_bytes(plan))
        runner.activate()
        return partial(runner.infer, {FRAMES: frame[None]}, check_inputs=False)


def _require_torch_gpu() -> None:
    if not torch.cuda.is_available():
        raise BackendError("PyTorch finds no GPU")
