"""Detection of the batch norms and input scaling that can be fused into a backbone's convolutions.

The data flow is traced in one forward pass, so the analysis needs no knowledge of the backbone's architecture.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# These are matched by exact type, because other subclasses compute more, such as weight standardization.
_FUSIBLE_CONVOLUTION_TYPES = (nn.Conv2d, Conv2dSame)
_FUSIBLE_NORM_TYPES = (nn.BatchNorm2d, BatchNormAct2d)


@dataclass(frozen=True)
class FusibleConvolution:
    """A convolution and the operations that can be fused into it.

    Attributes:
        conv: The convolution.
        norm: The batch norm that is the only consumer of the convolution's output, if there is one.
        absorbs_input_scale: Whether the division of the frame by `EcamNetwork.std` can be fused into it. This is true
            either for every consumer of the frame or for none.
    """

    conv: nn.Conv2d
    norm: nn.BatchNorm2d | None
    absorbs_input_scale: bool


@dataclass(frozen=True)
class _ModuleCall:
    module: nn.Conv2d | nn.BatchNorm2d
    input: Tensor
    output: Tensor


@torch.no_grad()
def find_fusible_convolutions(backbone: nn.Module) -> list[FusibleConvolution]:
    """Find every standard convolution that runs exactly once per forward pass.

    Args:
        backbone: A feature extractor in evaluation mode that takes (N, 3, H, W) input.

    Returns:
        The convolutions in execution order.
    """
    pixels = next(backbone.parameters()).new_zeros(1, 3, 64, 64)
    calls, consumers = _trace_forward_pass(backbone, pixels)
    call_counts = Counter(call.module for call in calls)
    conv_calls: dict[nn.Conv2d, _ModuleCall] = {}
    norm_by_input_id: dict[int, nn.BatchNorm2d] = {}
    for call in calls:
        if call_counts[call.module] > 1:
            continue
        if isinstance(call.module, nn.Conv2d) and type(call.module) in _FUSIBLE_CONVOLUTION_TYPES:
            conv_calls[call.module] = call
        elif isinstance(call.module, nn.BatchNorm2d) and type(call.module) in _FUSIBLE_NORM_TYPES:
            norm_by_input_id[id(call.input)] = call.module
    input_convs = [conv for conv, call in conv_calls.items() if call.input is pixels and conv.groups == 1]
    is_input_scale_fusible = len(input_convs) == consumers.count_consumers(pixels)
    return [
        FusibleConvolution(
            conv,
            norm_by_input_id.get(id(call.output)) if consumers.count_consumers(call.output) == 1 else None,
            absorbs_input_scale=is_input_scale_fusible and conv in input_convs,
        )
        for conv, call in conv_calls.items()
    ]


class _ConsumerCounter(TorchFunctionMode):
    """A context that counts, for each tensor, the operations that compute another tensor from it."""

    def __init__(self) -> None:
        super().__init__()
        self._consumed_tensors: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if _collect_tensors(result):  # a query such as `shape` is not a consumer
            self.record_consumer([*args, *(kwargs or {}).values()])
        return result

    def record_consumer(self, inputs: object) -> None:
        self._consumed_tensors += _collect_tensors(inputs)

    def count_consumers(self, tensor: Tensor) -> int:
        return sum(consumed is tensor for consumed in self._consumed_tensors)


def _trace_forward_pass(backbone: nn.Module, pixels: Tensor) -> tuple[list[_ModuleCall], _ConsumerCounter]:
    """Run `backbone` once, and record its convolution and batch norm calls and every tensor's consumers."""
    calls: list[_ModuleCall] = []

    def record_call(module: nn.Conv2d | nn.BatchNorm2d, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(_ModuleCall(module, inputs[0], output))

    hooks = [
        module.register_forward_hook(record_call)
        for module in backbone.modules()
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d)
    ]
    consumers = _ConsumerCounter()
    with consumers:
        feature_maps = backbone(pixels)
    consumers.record_consumer(feature_maps)  # the scale heads
    for hook in hooks:
        hook.remove()
    return calls, consumers


def _collect_tensors(value: object) -> list[Tensor]:
    """Return the tensors in `value`, which may be a nested list or tuple."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _collect_tensors(item)]
    return [value] if isinstance(value, Tensor) else []
