"""Resolution of `--backbone` to a file of pretrained weights, on disk or on the Hugging Face hub.

Only safetensors files are read, because loading a pickle can execute code.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from ecam.errors import ModelError, summarize_error
from ecam.options import parse_path

_WEIGHTS_FILE_NAME = "model.safetensors"
_CONFIG_FILE_NAME = "config.json"
_MAX_TIMEOUT_S = 24 * 3600
"""httpcore2 2.19 raises `OverflowError` for a timeout above 2^31 ms, which `HF_HUB_*_TIMEOUT` can exceed."""
_PICKLE_SUFFIXES = {".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar"}
_ALLOWED_MODEL_ARGS = {"num_classes", "global_pool", "drop_rate", "drop_path_rate", "features_only"}
"""The `model_args` of a timm config that do not affect the feature maps."""


@dataclass(frozen=True)
class BackboneCheckpoint:
    """Backbone weights that the user supplied in place of timm's.

    Attributes:
        backbone: The timm name of the network that the weights belong to.
        path: The safetensors file.
        mean: The RGB mean of the input normalization, from 0 to 1. None for timm's default for `backbone`.
        std: Its standard deviation, likewise.
    """

    backbone: str
    path: Path
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


def get_timm_weights(backbone: str) -> Path:
    """Return timm's pretrained weights, and download them if they are not cached.

    Args:
        backbone: A timm model name, with or without a pretrained tag.

    Returns:
        The path of the safetensors file in the hub cache.

    Raises:
        ModelError: If timm has no weights for `backbone`, or the download fails.
    """
    try:
        repository = timm.models.get_pretrained_cfg(backbone).hf_hub_id
    except (RuntimeError, AttributeError):  # an unknown tag, or a model without pretrained weights
        repository = None
    if not repository:
        raise ModelError(
            f"timm has no pretrained weights for {backbone}; pass --backbone {backbone}:FILE, or --no-pretrained"
        )
    return _download_hub_file(repository, _WEIGHTS_FILE_NAME)


def find_checkpoint(backbone_spec: str) -> BackboneCheckpoint | None:
    """Resolve the value of `--backbone`, and download the checkpoint if it is on the hub.

    Args:
        backbone_spec: A timm name, `TIMM_NAME:FILE`, a file, `[local-dir:]DIRECTORY` or
            `[hf-hub:]OWNER/NAME[@REVISION]`. A revision requires the prefix.

    Returns:
        The checkpoint, or None if `backbone_spec` is only a timm name.

    Raises:
        ModelError: If the checkpoint is missing, is a pickle, or does not identify an unmodified timm model.
    """
    prefix, _, location = backbone_spec.partition(":")
    if location and timm.is_model(prefix):
        return _find_local_checkpoint(parse_path(location), prefix)
    if prefix == "local-dir":
        return _find_local_checkpoint(parse_path(location))
    if prefix in ("hf-hub", "hf_hub"):
        return _download_hub_checkpoint(location)
    path = parse_path(backbone_spec)
    is_file_name = path.suffix.lower() in (".safetensors", *_PICKLE_SUFFIXES)
    if _is_timm_name(backbone_spec) and not is_file_name:
        return None
    # A mistyped local path must not be sent to the hub.
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", backbone_spec) and not is_file_name and not path.parent.exists()
    return _download_hub_checkpoint(backbone_spec) if is_hub_name else _find_local_checkpoint(path)


def _is_timm_name(name: str) -> bool:
    """Return whether `name` is a timm model name without a source prefix or a path."""
    return bool(timm.is_model(name) and re.fullmatch(r"[\w.]+", name))


def _find_local_checkpoint(path: Path, backbone: str | None = None) -> BackboneCheckpoint:
    """Resolve a file or a timm model directory. Without `backbone`, the config or the file name must provide it."""
    if not path.exists():
        raise ModelError(
            f"--backbone {path} is neither a file nor a timm name; for a model on the hub, pass hf-hub:OWNER/NAME"
        )
    weights_path = path / _WEIGHTS_FILE_NAME if path.is_dir() else path
    if weights_path.suffix.lower() in _PICKLE_SUFFIXES or not weights_path.exists():
        raise ModelError(
            f"{path} must be or contain a safetensors file; ecam does not load pickles, which can execute code. If you "
            "trust the file, convert it: "
            "safetensors.torch.save_file(timm.models.load_state_dict('NAME.pth'), 'NAME.safetensors')"
        )
    config_path = weights_path.with_name(_CONFIG_FILE_NAME)
    if weights_path.name == _WEIGHTS_FILE_NAME and config_path.exists() and not backbone:
        return _create_checkpoint(_read_timm_config(config_path, str(path)), weights_path)
    return BackboneCheckpoint(backbone or _infer_backbone_name(weights_path), weights_path)


def _infer_backbone_name(weights_path: Path) -> str:
    """Return the longest timm name in the file name. The tensors alone do not determine a network's padding."""
    normalized_stem = f"_{re.sub(r'[^a-z0-9]+', '_', weights_path.stem.lower())}_"
    if not (names := [name for name in timm.list_models() if f"_{name.lower()}_" in normalized_stem]):
        raise ModelError(
            f"cannot infer the backbone from the file name {weights_path}; "
            f"prefix it with a timm name, as in resnet50:{weights_path}"
        )
    return str(max(names, key=len))


def _download_hub_checkpoint(hub_name: str) -> BackboneCheckpoint:
    repository, _, revision = hub_name.partition("@")
    # The config is validated first, to avoid a large download for an unsupported model.
    config = _read_timm_config(_download_hub_file(repository, _CONFIG_FILE_NAME, revision or None), hub_name)
    return _create_checkpoint(config, _download_hub_file(repository, _WEIGHTS_FILE_NAME, revision or None))


def _create_checkpoint(config: dict[str, Any], weights_path: Path) -> BackboneCheckpoint:
    preprocessing = config.get("pretrained_cfg", config)
    mean, std = (tuple(preprocessing[key]) if key in preprocessing else None for key in ("mean", "std"))
    return BackboneCheckpoint(config["architecture"], weights_path, mean, std)


def _read_timm_config(config_path: Path, source_name: str) -> dict[str, Any]:
    """Parse a `config.json`, and check that it describes an unmodified timm model."""
    try:
        config = dict(json.loads(config_path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"the {_CONFIG_FILE_NAME} of {source_name} is not a valid JSON object: {summarize_error(error)}"
        ) from error
    if not _is_timm_name(architecture := str(config.get("architecture"))):
        raise ModelError(
            f"{source_name} is not a timm model: `architecture` in its {_CONFIG_FILE_NAME} must be a timm name, "
            f"got {architecture!r:.80}"
        )
    if overridden_args := sorted(set(config.get("model_args") or ()) - _ALLOWED_MODEL_ARGS):
        raise ModelError(
            f"{source_name} overrides `{overridden_args[0]}` of {architecture} in `model_args`; "
            "a model card can describe only an unmodified timm model"
        )
    return config


def _download_hub_file(repository: str, file_name: str, revision: str | None = None) -> Path:
    """Return a repository's file from the local cache, and contact the hub only if it is not cached."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)
    try:
        if isinstance(cached_path := try_to_load_from_cache(repository, file_name, revision=revision), str):
            return Path(cached_path)
        return Path(hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:  # no network, no such repository, or a repository with only a pickle
        raise ModelError(
            f"cannot download {file_name} of {repository} from the hub: {summarize_error(error)}"
        ) from error
