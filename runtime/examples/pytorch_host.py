"""Score a frame that is in a PyTorch tensor, on the GPU if one is available.

Usage: python pytorch_host.py MODEL IMAGE
"""

import sys

import torch

from ecam import Classifier, read_image

device = "cuda" if torch.cuda.is_available() else "cpu"
frame = torch.tensor(read_image(sys.argv[2]), device=device)
with Classifier(sys.argv[1], device=device) as classifier:
    prediction = classifier.predict(frame, heatmap="device" if device == "cuda" else True)
if prediction.reason:
    print(f"cannot be assessed: {prediction.reason}")
else:
    heatmap = torch.from_dlpack(prediction.heatmap)  # shares the heatmap's memory
    print(f"{prediction.label} {prediction.score:.3f}, heatmap on {heatmap.device}")
