"""Reading, checking and writing `run.json`, the record of the run that a directory belongs to.

The same run resumes in that directory, and a run with other options or other data is rejected.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from ecam.errors import EcamError
from ecam.file_io import write_json
from ecam_training.data.dataset import Sample, hash_dataset
from ecam_training.fitting.config import FINAL_MODEL_NAME, TrainingConfig
from ecam_training.fitting.options import TrainingOptions
from ecam_training.fitting.recipes import RECIPES, Recipe

RUN_RECORD_NAME = "run.json"
"""The record's file name in the run directory."""
_FORMAT_VERSION = 2


def read_recorded_recipe(run_directory: Path, options: TrainingOptions) -> Recipe | None:
    """Read the recipe that a run started with, so that resuming it is unaffected by this release's defaults.

    Args:
        run_directory: The value of `--out`.
        options: The user's options.

    Returns:
        The recorded recipe, or None if there is no record or it is for another `--recipe`.

    Raises:
        EcamError: If the record is invalid or has unknown recipe values.
    """
    record = _read_run_record(run_directory)
    if record is None or record.get("recipe") != options.recipe:
        return None
    try:
        return RECIPES[options.recipe].with_stored_values(record["recipe_values"])
    except (KeyError, AttributeError) as error:
        raise EcamError(
            f"{run_directory / RUN_RECORD_NAME} is damaged or from a later release: "
            "`recipe_values` is missing or invalid; choose another --out"
        ) from error


def validate_same_run(
    run_directory: Path, options: TrainingOptions, config: TrainingConfig, samples: Sequence[Sample]
) -> None:
    """Check that a directory is unused or belongs to this run. The hardware may differ from the recorded one.

    Args:
        run_directory: The value of `--out`.
        options: The user's options before `resolve_config`, which is how a format 1 record stores them.
        config: The resolved configuration.
        samples: The whole dataset.

    Raises:
        EcamError: If the record is invalid or has other options or data, or there is a model without a record.
    """
    if (record := _read_run_record(run_directory)) is None:
        if any(run_directory.glob("*.safetensors")):
            raise EcamError(
                f"{run_directory} already contains a model without a {RUN_RECORD_NAME}; choose another --out"
            )
        return
    record.setdefault("int8", False)  # format 1 has no such option
    if record.get("format") == 1:
        identity = {**asdict(options), "data": hash_dataset(samples)}
    else:
        identity = _build_run_identity(config, samples)
    expected_values = json.loads(json.dumps(identity))  # converts tuples to lists, as in the record
    if changed_keys := [key for key, value in expected_values.items() if value != record.get(key)]:
        raise EcamError(
            f"{run_directory} contains a run that differs in {', '.join(changed_keys)}; choose another --out"
        )


def write_run_record(run_directory: Path, config: TrainingConfig, samples: Sequence[Sample]) -> None:
    """Atomically write the record of `config` and of the dataset `samples` into `run_directory`."""
    record = {
        **_build_run_identity(config, samples),
        "recipe_values": msgspec.to_builtins(config.recipe),
        **asdict(config.device_config),
    }
    write_json(run_directory / RUN_RECORD_NAME, record)


def _read_run_record(run_directory: Path) -> dict[str, Any] | None:
    if not (path := run_directory / RUN_RECORD_NAME).exists():
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise EcamError(f"{path} is damaged: it is not a valid JSON object; choose another --out") from error


def _build_run_identity(config: TrainingConfig, samples: Sequence[Sample]) -> dict[str, object]:
    """Return the entries of the record that must be equal for a run to resume."""
    return {
        "format": _FORMAT_VERSION,
        **asdict(config.options),
        "fold_steps": {name: count for name, count in config.step_counts.items() if name != FINAL_MODEL_NAME},
        "data": hash_dataset(samples),
    }
