"""Reading and replacing the model card of a safetensors or ONNX file, without running the model.

PyTorch is imported only for safetensors files.
"""

from pathlib import Path

import onnx

from ecam.errors import ModelError
from ecam.file_io import write_bytes
from ecam.model.model_card import CARD_METADATA_KEY, ModelCard
from ecam.model.onnx_io import read_onnx
from ecam.optional_imports import require_extra


def read_card(path: Path) -> ModelCard:
    """Read the card of a model file in which `write_with_card` can replace it.

    Args:
        path: A safetensors file, or an ONNX file that was exported without `--screen`.

    Returns:
        The card.

    Raises:
        ModelError: If the file has another format or no valid card.
    """
    if path.suffix.lower() == ".safetensors":
        with require_extra("train"):
            from ecam_training.model.weights import read_tensors

        _, metadata = read_tensors(path)
        return ModelCard.from_json(metadata.get(CARD_METADATA_KEY), path)
    if path.suffix.lower() == ".onnx":
        _, card = read_onnx(path)
        if not card.export.screen:
            return card
    raise ModelError(
        f"{path} cannot be changed: the model must be a safetensors file, or an ONNX file exported without --screen; "
        "change the file that it was built from, and build it again"
    )


def write_with_card(source_path: Path, card: ModelCard, output_path: Path) -> None:
    """Copy a model file with another card.

    Args:
        source_path: A file that `read_card` accepts.
        card: The new card.
        output_path: The file to write atomically, in the same format. It may be `source_path`.
    """
    if source_path.suffix.lower() == ".onnx":
        model, _ = read_onnx(source_path)
        onnx.helper.set_model_props(model, {CARD_METADATA_KEY: card.to_json()})
        write_bytes(output_path, model.SerializeToString())
    else:
        from ecam_training.model.weights import read_tensors, write_tensors

        tensors, _ = read_tensors(source_path)
        write_tensors(output_path, tensors, {CARD_METADATA_KEY: card.to_json()})
