"""Reading of ONNX model files, and extraction of subgraphs."""

from pathlib import Path
from typing import TYPE_CHECKING

from ecam.errors import ModelError, summarize_error
from ecam.model.model_card import CARD_METADATA_KEY, ModelCard, validate_model_file

if TYPE_CHECKING:
    import onnx


def read_onnx(path: Path) -> tuple["onnx.ModelProto", ModelCard]:
    """Read an ONNX file that `ecam export` wrote.

    Args:
        path: The file.

    Returns:
        The model and its card.

    Raises:
        ModelError: If the file is missing, too large or corrupt, refers to external data, or has no valid card.
    """
    import onnx
    from google.protobuf.message import DecodeError

    validate_model_file(path)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise ModelError(
            f"{path} is truncated or is not an ONNX file ({summarize_error(error)}); copy or export it again"
        ) from error
    if any(tensor.external_data for tensor in model.graph.initializer):
        raise ModelError(f"{path} stores its weights in external files; create a single file with `ecam export`")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return model, ModelCard.from_json(metadata.get(CARD_METADATA_KEY), path)


def read_runtime_onnx(path: Path) -> tuple["onnx.ModelProto", ModelCard]:
    """Read an ONNX file that `Classifier` can run.

    Args:
        path: The file.

    Returns:
        The model and its card.

    Raises:
        ModelError: As for `read_onnx`, or if the file was exported for a host that runs it without ecam.
    """
    model, card = read_onnx(path)
    card.validate_runtime_compatible(path)
    return model, card


def extract_subgraph(model: "onnx.ModelProto", output_names: tuple[str, ...]) -> "onnx.ModelProto":
    """Copy a model with only the nodes that some of its outputs depend on.

    Args:
        model: It is not modified.
        output_names: The outputs to keep.

    Returns:
        A model with the same inputs.

    Raises:
        ModelError: If the graph lacks one of the outputs.
    """
    import onnx.utils

    input_names = [value.name for value in model.graph.input]
    try:
        return onnx.utils.Extractor(model).extract_model(input_names, list(output_names))
    except (ValueError, KeyError) as error:
        raise ModelError(
            f"the model's graph was modified after export ({summarize_error(error)}); export it again"
        ) from error
