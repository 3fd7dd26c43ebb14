"""Score a frame that is in a PyCUDA array on the GPU.

Usage: python pycuda_host.py MODEL IMAGE
"""

import sys

import pycuda.autoprimaryctx  # noqa: F401 (not autoinit: ecam, like PyTorch and CuPy, uses the primary context)
from pycuda import driver, gpuarray

from ecam import Classifier, read_image

stream = driver.Stream()
frame = gpuarray.to_gpu_async(read_image(sys.argv[2]), stream=stream)
with Classifier(sys.argv[1], device="cuda") as classifier:
    prediction = classifier.predict(frame, stream=stream.handle)
print(prediction.label or prediction.reason, prediction.score)
