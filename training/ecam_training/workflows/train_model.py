"""`ecam train`: training of one model to deploy, optionally after the paper's cross-validation."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from accelerate import Accelerator
from msgspec import structs

from ecam.errors import EcamError
from ecam.manifests.rows import TEST, LabelMapLike, ManifestOptions
from ecam.options import BoxLike, PathLike, parse_path, parse_paths
from ecam_training.data.dataset import open_dataset
from ecam_training.evaluation.compared_run import ComparedRun, read_compared_run
from ecam_training.fitting.config import FINAL_MODEL_NAME, DeviceConfig, TrainingConfig, resolve_config
from ecam_training.fitting.fit import fit_model
from ecam_training.fitting.loop import create_accelerator
from ecam_training.fitting.options import TrainingOptions
from ecam_training.model import weights
from ecam_training.model.initial_weights import InitialWeights
from ecam_training.reporting.report import validate_report_paths
from ecam_training.workflows import run_record
from ecam_training.workflows.dataset_splits import DatasetSplits
from ecam_training.workflows.preflight import validate_deployable
from ecam_training.workflows.results import TrainingResult
from ecam_training.workflows.run_evaluation import RunEvaluator, create_study_info

_DEFAULT_RUN_DIRECTORY = Path("runs/model")


def train(
    data: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    positive: str | Iterable[str] | None = None,
    folds: int | str | None = None,
    seed: int | str | None = None,
    arch: str | None = None,
    recipe: str | None = None,
    backbone: PathLike | None = None,
    init: PathLike | None = None,
    no_pretrained: bool = False,
    height: int | str | None = None,
    steps: int | str | None = None,
    int8: bool = False,
    sensitivity: float | str | None = None,
    notes: str | None = None,
    exclude: BoxLike | Iterable[BoxLike] | None = None,
    map: LabelMapLike | None = None,
    encoding: str | None = None,
    by: str | Iterable[str] | None = None,
    compare: PathLike | Iterable[PathLike] | None = None,
    device: str | None = None,
) -> TrainingResult:
    """Train a model and, with `folds`, cross-validate it first, as `ecam train` does.

    A second call with the same data and options resumes an interrupted run, or scores a finished run again without
    training. None selects an option's default. A number may also be given as a string.

    Args:
        data: One or several CSV or xlsx manifests, review marks files, or directories of `class/patient/image`. A
            `test` split in them is scored by the final model.
        out: The run's directory; by default, `runs/model`.
        positive: One or several classes that raise an alert. By default, all except `benign`, `healthy`, `normal`,
            `negative`, `none`, `0` and those that are negative in `init`.
        folds: The number of cross-validation folds, at least 2; by default, no cross-validation. A manifest's `fold`
            column assigns them, if it has one.
        seed: The seed of the splits and of training, from 0 to 2^32 - 1; by default, 0.
        arch: `ecam` (the default), or `cam` for the paper's baseline.
        recipe: `default`, or `paper` for the paper's training procedure.
        backbone: A timm name, `hf-hub:OWNER/NAME`, a timm model's directory, or `[NAME:]FILE.safetensors`; by default,
            `mobilenetv4_conv_small.e2400_r224_in1k`.
        init: An ecam model to fine-tune: its `.safetensors` file, its run's directory, or a result of `train`. It
            determines `arch` and `backbone`, and its classes may differ from the data's.
        no_pretrained: If True, training starts from random weights and downloads nothing.
        height: The working height in pixels, from 32 to 2160, or `native` for no scaling. By default, that of `init`,
            or else 308, or `native` if the median image is under 200 pixels high.
        steps: The number of training steps of each model; by default, it depends on the number of frames. With
            `init`, 0 keeps the weights and only calibrates.
        int8: If True, the network is quantized before it is calibrated and tested.
        sensitivity: Selects the highest threshold that reaches this sensitivity on the validation frames; above 0 and
            at most 1. By default, the threshold lies between the positive and the negative validation scores.
        notes: Text to store in the model card, such as a description of the data and its license.
        exclude: One or several boxes inside the field of view to ignore, as "X,Y,W,H" or a tuple, in pixels.
        map: Renames the data's labels: "LABEL=CLASS" strings or a mapping. An empty or None class excludes the label.
        encoding: The encoding of CSV manifests, such as `cp1250`; by default, it is detected.
        by: One or several manifest columns, for each of which the metrics are also reported per subgroup. It requires
            `folds` or a test split.
        compare: One or several reports, or their directories, on the same frames, for paired differences. They are
            compared with the cross-validation or, without `folds`, with the test split.
        device: `cpu` or `cuda`; by default, a GPU if there is one.

    Returns:
        The final model, and the reports of the cross-validation and of the test split where those exist.

    Raises:
        EcamError: If an option or the data is invalid, if the backbone cannot be deployed, or if `out` contains a run
            with other data or options. Nothing has been written in these cases.
    """
    run_directory, sources = _DEFAULT_RUN_DIRECTORY if out is None else parse_path(out), parse_paths(data)
    options = TrainingOptions.from_options(
        {
            "positive": positive,
            "folds": folds,
            "seed": seed,
            "arch": arch,
            "recipe": recipe,
            "backbone": backbone,
            "init": init,
            "no_pretrained": no_pretrained,
            "height": height,
            "steps": steps,
            "int8": int8,
            "sensitivity": sensitivity,
            "notes": notes,
            "exclude": exclude,
        }
    )
    manifest_options = ManifestOptions.from_options(encoding=encoding, subgroup_columns=by, label_map=map)
    return _run_training(sources, run_directory, options, manifest_options, parse_paths(compare), device)


def _run_training(
    sources: Sequence[Path],
    run_directory: Path,
    options: TrainingOptions,
    manifest_options: ManifestOptions,
    compared_run_paths: Sequence[Path],
    device: str | None,
) -> TrainingResult:
    """Validate all inputs, and only then write `run.json`, train and evaluate."""
    initial_weights, accelerator = _resolve_initial_weights(options), create_accelerator(device)
    if not (run_directory / run_record.RUN_RECORD_NAME).exists():
        validate_deployable(initial_weights)
    subgroup_columns = manifest_options.subgroup_columns
    with open_dataset(sources, options.exclude, manifest_options, is_quiet=not accelerator.is_main_process) as samples:
        splits = DatasetSplits.from_samples(samples, sources, options, initial_weights)
        if splits.folds or splits.test_samples:
            validate_report_paths(run_directory, sources, compared_run_paths)
        elif subgroup_columns or compared_run_paths:
            raise EcamError("--by and --compare need test frames; pass --folds, or add a test split to the data")
        compared_samples = splits.development_samples if splits.folds else splits.test_samples
        compared_runs = [read_compared_run(path, compared_samples, splits.card) for path in compared_run_paths]

        splits_by_model = {splits.fold_model_names[name]: split for name, split in splits.folds.items()}
        splits_by_model[FINAL_MODEL_NAME] = splits.final_split
        recipe = run_record.read_recorded_recipe(run_directory, options)
        device_config = DeviceConfig.from_accelerator(accelerator)
        config = resolve_config(options, initial_weights, splits.card, splits_by_model, device_config, recipe)
        run_record.validate_same_run(run_directory, options, config, samples)

        accelerator.wait_for_everyone()  # every process has validated the directory before anything is written to it
        if accelerator.is_main_process:
            # A finished run keeps the record of the machine that trained it.
            if not _get_model_path(run_directory, FINAL_MODEL_NAME).exists():
                run_record.write_run_record(run_directory, config, samples)
            splits.log_summary()
        precision = "int8" if options.int8 else "fp32"
        cautions = splits.card.training.cautions
        evaluator = RunEvaluator(sources, subgroup_columns, cautions, device_config.device, precision)
        return _fit_and_evaluate(splits, config, accelerator, run_directory, evaluator, compared_runs)


def _resolve_initial_weights(options: TrainingOptions) -> InitialWeights:
    if options.init is None:
        return InitialWeights.from_backbone(options.backbone, options.arch, pretrained=options.pretrained)
    initial_weights = InitialWeights.from_model(parse_path(options.init))
    has_other_backbone = options.backbone not in (TrainingOptions.backbone, initial_weights.backbone)
    has_other_architecture = options.arch not in (TrainingOptions.arch, initial_weights.architecture)
    if has_other_backbone or has_other_architecture:
        raise EcamError(
            f"--init {options.init} is {initial_weights.architecture} on {initial_weights.backbone}; "
            "omit --backbone and --arch"
        )
    return initial_weights


def _fit_and_evaluate(
    splits: DatasetSplits,
    config: TrainingConfig,
    accelerator: Accelerator,
    run_directory: Path,
    evaluator: RunEvaluator,
    compared_runs: Sequence[ComparedRun],
) -> TrainingResult:
    card, study_report, test_report = splits.card, None, None
    fold_paths = {name: _get_model_path(run_directory, stem) for name, stem in splits.fold_model_names.items()}
    for name, split in splits.folds.items():
        fit_model(split, card, config, accelerator, fold_paths[name])
    if splits.folds and accelerator.is_main_process:
        study_report = evaluator.evaluate_cross_validation(
            splits.development_samples, splits.folds, fold_paths, run_directory, compared_runs
        )
        training = structs.replace(card.training, study=create_study_info(study_report, card))
        card = structs.replace(card, training=training)
    model_path = _get_model_path(run_directory, FINAL_MODEL_NAME)
    fit_model(splits.final_split, card, config, accelerator, model_path)
    if splits.test_samples and accelerator.is_main_process:
        report_directory, test_compared_runs = (
            (run_directory / TEST, ()) if study_report else (run_directory, compared_runs)
        )
        test_report = evaluator.evaluate_test_split(
            splits.test_samples, splits.final_split, model_path, report_directory, test_compared_runs
        )
    return TrainingResult(model_path, weights.load_model(model_path)[1], study_report, test_report)


def _get_model_path(run_directory: Path, model_name: str) -> Path:
    return run_directory / f"{model_name}.safetensors"
