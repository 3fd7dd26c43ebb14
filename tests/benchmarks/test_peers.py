"""The CUDA branch of the unoptimized PyTorch deployment, run on the CPU."""

import numpy as np
import torch

from ecam_export import REFERENCE_WEIGHTS
from harness.peers import Peers, UnoptimizedModel


def test_cuda_peer_uploads_the_frame_from_pinned_memory(frame, tmp_path, monkeypatch):
    """`torch.tensor` is not patched, so it raises for `pin_memory=True` with a NumPy array, as it does on a GPU."""
    create_call = Peers(REFERENCE_WEIGHTS, tmp_path).get_call_factories("cuda")["unoptimized torch cuda fp16"]
    pinned_tensors, uploaded_tensors, convert_tensor = [], [], torch.Tensor.to

    def fake_pin_memory(tensor):
        pinned_tensors.append(tensor.clone())
        return pinned_tensors[-1]

    def fake_upload(tensor, *arguments, **options):
        if arguments != ("cuda",):
            return convert_tensor(tensor, *arguments, **options)
        uploaded_tensors.append(tensor)
        return tensor

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", fake_pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", fake_upload)
    monkeypatch.setattr(UnoptimizedModel, "to", lambda self, *_, **__: self)
    logits, heatmaps = create_call(frame)()

    (pinned_tensor,), (uploaded_tensor,) = pinned_tensors, uploaded_tensors
    assert uploaded_tensor is pinned_tensor
    assert np.array_equal(pinned_tensor.numpy(), frame[None])
    assert (logits.shape, heatmaps.shape) == ((1, 2), (1, *frame.shape[:2]))
