"""Training of the eCAM network, evaluation of models on labeled data, and threshold selection."""

import importlib
from typing import TYPE_CHECKING

from ecam.optional_imports import require_extra

if TYPE_CHECKING:
    from ecam_training.workflows.evaluate_model import evaluate
    from ecam_training.workflows.set_threshold import set_threshold
    from ecam_training.workflows.train_model import train

__all__ = ["evaluate", "set_threshold", "train"]

# Each function's module and the extra that it needs. They are imported on first use, since only `train` needs PyTorch.
_LAZY_IMPORTS = {
    "evaluate": ("evaluate_model", "evaluate"),
    "set_threshold": ("set_threshold", "evaluate"),
    "train": ("train_model", "train"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'ecam_training' has no attribute {name!r}")
    module_name, extra = _LAZY_IMPORTS[name]
    with require_extra(extra):
        return getattr(importlib.import_module(f"ecam_training.workflows.{module_name}"), name)
