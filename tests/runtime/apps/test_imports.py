"""What importing `ecam`, and with it the batch runner, loads and prints."""

from helpers.support import run_python


def test_import_prints_nothing_starts_no_thread_and_loads_no_backend():
    code = """
import logging, sys, psutil
import ecam
assert psutil.Process().num_threads() == 1 and "numpy" not in sys.modules
from ecam import *
assert not logging.root.handlers and not logging.getLogger("ecam").handlers
assert not {"torch", "cv2", "av", "onnxruntime", "openvino"} & set(sys.modules)
assert not {"distributed", "charset_normalizer", "openpyxl"} & set(sys.modules)
"""
    process = run_python("-c", code)
    assert process.stdout + process.stderr == ""
