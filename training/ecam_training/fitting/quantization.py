"""Post-training INT8 quantization.

It runs before the head refit and the calibration, so that both are fitted to the quantized network. Convolution inputs
have 8 bits with one scale per channel, and weights have 7 bits; see `ecam_training.model.int8`. Upsampling, pooling,
the fusion and linear layers such as ConvNeXt's stay in FP32.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ecam.array_types import Pixels
from ecam.model.model_card import ModelCard
from ecam_training.data.dataset import Sample, subsample
from ecam_training.fitting.augment import create_frame_views
from ecam_training.model import int8
from ecam_training.model.fusion_analysis import FusibleConvolution, find_fusible_convolutions
from ecam_training.model.network import EcamNetwork

_MAX_CALIBRATION_FRAMES = 48
_MIN_RELATIVE_RANGE = 0.1
"""A channel's minimum range, as a fraction of the tensor's mean range.

A channel that is nearly inactive on the calibration frames may still respond to other frames.
"""


class _ActivationStatistics(NamedTuple):
    """Per-channel statistics of a convolution's input over the calibration frames, each of shape (C,)."""

    minimum: Tensor
    maximum: Tensor
    mean: Tensor


def generate_calibration_frames(samples: Sequence[Sample], card: ModelCard, seed: int) -> Iterator[Pixels]:
    """Generate the frames that determine the activation ranges.

    Degraded views are included, so that the ranges also cover the activations of noisy or compressed video.

    Args:
        samples: The training samples, of which up to about 48 are used.
        card: Provides the working height.
        seed: The run's seed.

    Yields:
        Preprocessed (H, W, 3) frames: each original, followed by its five degraded views.
    """
    rng = np.random.default_rng([seed, 4])
    for sample in subsample(samples, _MAX_CALIBRATION_FRAMES):
        for view in create_frame_views(sample.preprocess(card.working_height), rng):
            yield view.fill_background()


@torch.no_grad()
def quantize_network(network: EcamNetwork, frames: Iterable[Pixels]) -> None:
    """Round the weights of the backbone's and the heads' convolutions, and attach their input quantizers.

    Args:
        network: In evaluation mode. Modified in place.
        frames: Preprocessed (H, W, 3) frames. Each channel's range covers its extreme values on them.
    """
    network.mean.round_()  # so that a pixel minus the mean is an integer
    convolutions = [
        *find_fusible_convolutions(network.backbone),
        *(FusibleConvolution(head.classify, None, absorbs_input_scale=False) for head in network.scales),
    ]
    module_names = {module: name for name, module in network.named_modules()}
    quantization_map = {}
    for fusible, statistics in _measure_activations(network, convolutions, frames).items():
        if fusible.absorbs_input_scale:
            # One step is one 8-bit level. Values over 127 levels from the mean color, the brightest glare, are clipped.
            parameters = int8.QuantizationParameters(1 / network.std, is_signed=True)
        else:
            parameters = _select_quantization_parameters(statistics)
        weight_error = _round_weights(fusible.conv.weight, parameters)
        _correct_bias(fusible, (weight_error * int8.broadcast_to_weight(statistics.mean, weight_error)).sum((1, 2, 3)))
        quantization_map[module_names[fusible.conv]] = parameters
    int8.attach_quantizers(network, quantization_map)


@torch.no_grad()
def requantize_weights(network: EcamNetwork) -> None:
    """Round the weights of `network` again, in place, after some have changed. No effect unless it is quantized."""
    for name, parameters in int8.read_quantization_map(network.state_dict()).items():
        _round_weights(network.get_parameter(f"{name}.weight"), parameters)


def _measure_activations(
    network: EcamNetwork, convolutions: Sequence[FusibleConvolution], frames: Iterable[Pixels]
) -> dict[FusibleConvolution, _ActivationStatistics]:
    frame_statistics: dict[FusibleConvolution, list[Tensor]] = defaultdict(list)

    def record_input(fusible: FusibleConvolution, _conv: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        activations = inputs[0][0].permute(1, 2, 0).flatten(0, 1)  # (h * w, C)
        frame_statistics[fusible].append(torch.stack([activations.amin(0), activations.amax(0), activations.mean(0)]))

    hooks = [fusible.conv.register_forward_pre_hook(partial(record_input, fusible)) for fusible in convolutions]
    for frame in frames:
        network.compute_scale_logits(torch.tensor(frame, device=network.mean.device)[None])
    for hook in hooks:
        hook.remove()

    statistics = {}
    for fusible, records in frame_statistics.items():
        minima, maxima, means = torch.stack(records, 1)
        statistics[fusible] = _ActivationStatistics(minima.amin(0), maxima.amax(0), means.mean(0))
    return statistics


def _select_quantization_parameters(statistics: _ActivationStatistics) -> int8.QuantizationParameters:
    """Select scales that map each channel's largest magnitude to the largest integer."""
    magnitudes = torch.maximum(statistics.maximum, -statistics.minimum)
    magnitudes = magnitudes.clamp(min=_MIN_RELATIVE_RANGE * float(magnitudes.mean()) + 1e-12)
    unscaled = int8.QuantizationParameters(magnitudes, is_signed=bool(statistics.minimum.min() < 0))
    return unscaled._replace(scale=magnitudes / unscaled.integer_range[1])


def _round_weights(weight: Tensor, parameters: int8.QuantizationParameters) -> Tensor:
    """Round `weight` in place to values that quantize exactly, and return the change of each element."""
    integer_weight, output_scales = parameters.quantize_weights(weight)
    weight_error = integer_weight * output_scales / parameters.get_weight_scales(weight) - weight
    weight.add_(weight_error)
    return weight_error


def _correct_bias(fusible: FusibleConvolution, output_shift: Tensor) -> None:
    """Cancel the shift of each output channel's mean that weight rounding causes. Pooling would not average it out."""
    if fusible.conv.bias is not None:
        fusible.conv.bias.sub_(output_shift)
    elif fusible.norm is not None and fusible.norm.running_mean is not None:
        fusible.norm.running_mean.add_(output_shift)
