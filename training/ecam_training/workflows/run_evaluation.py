"""Evaluation of a training run: each test frame is scored by a model that was not trained on its patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ecam.inference.classifier import Classifier
from ecam.model.model_card import ModelCard, StudyInfo
from ecam_training.data.dataset import Sample, count_samples_by_class
from ecam_training.data.splits import Split
from ecam_training.evaluation.compared_run import ComparedRun
from ecam_training.evaluation.scoring import EvaluationFold, evaluate_folds
from ecam_training.evaluation.summary import resolve_metric_name
from ecam_training.reporting.report import Report, write_report
from ecam_training.stats.metrics import METRIC_NAMES


@dataclass(frozen=True)
class RunEvaluator:
    """Scores a run's models and writes their reports.

    Attributes:
        sources: The run's manifests and directories.
        subgroup_columns: The columns that the frames were read with.
        cautions: Shown in each report.
        device: The device to score on.
        precision: The precision to score in.
    """

    sources: Sequence[Path]
    subgroup_columns: Sequence[str]
    cautions: Sequence[str]
    device: str
    precision: str

    def evaluate_cross_validation(
        self,
        samples: Sequence[Sample],
        splits: dict[str, Split],
        model_paths: dict[str, Path],
        output_directory: Path,
        compared_runs: Sequence[ComparedRun],
    ) -> Report:
        """Score each frame with the model of its patient's test fold.

        Args:
            samples: The frames outside the user's test split, including those that cannot be assessed.
            splits: Each fold's split, by fold name.
            model_paths: Each fold's model, by fold name.
            output_directory: Where the report is written.
            compared_runs: Runs on `samples` to compare with.

        Returns:
            The report, pooled over the folds.
        """
        fold_by_group = {sample.group: name for name, split in splits.items() for sample in split.test}
        for sample in samples:  # a patient without an assessable frame is in no split, so any fold may score them
            fold_by_group.setdefault(sample.group, sample.row.fold if sample.row.fold in splits else next(iter(splits)))
        folds = []
        for name, split in splits.items():
            test_samples = [sample for sample in samples if fold_by_group[sample.group] == name]
            folds.append(self._create_fold(name, split, test_samples, model_paths[name]))
        return self._evaluate_and_report(folds, output_directory, compared_runs)

    def evaluate_test_split(
        self,
        test_samples: Sequence[Sample],
        split: Split,
        model_path: Path,
        output_directory: Path,
        compared_runs: Sequence[ComparedRun],
    ) -> Report:
        """Score the user's test split with the final model.

        Args:
            test_samples: The test split, including frames that cannot be assessed.
            split: The frames that the model was trained and validated on.
            model_path: The final model.
            output_directory: Where the report is written.
            compared_runs: Runs on `test_samples` to compare with.

        Returns:
            The report.
        """
        fold = self._create_fold("test", split, test_samples, model_path)
        return self._evaluate_and_report([fold], output_directory, compared_runs)

    def _create_fold(self, name: str, split: Split, test_samples: Sequence[Sample], model_path: Path) -> EvaluationFold:
        split_sizes = {
            "train": count_samples_by_class(split.train),
            "validation": count_samples_by_class(split.validation),
            "test": count_samples_by_class(test_samples),
        }
        open_classifier = partial(Classifier, model_path, device=self.device, precision=self.precision)
        return EvaluationFold(name, test_samples, split_sizes, model_path, open_classifier)

    def _evaluate_and_report(
        self, folds: Sequence[EvaluationFold], output_directory: Path, compared_runs: Sequence[ComparedRun]
    ) -> Report:
        evaluation = evaluate_folds(folds, list(self.cautions))
        return write_report(evaluation, output_directory, self.sources, self.subgroup_columns, compared_runs)


def create_study_info(report: Report, card: ModelCard) -> StudyInfo:
    """Return the pooled metrics of a cross-validation's `report`, in the form that the final model's `card` stores."""
    pooled = report.metrics["pooled"]
    return StudyInfo(
        len(report.metrics["folds"]),
        **{name: pooled.get(resolve_metric_name(name, card)) for name in METRIC_NAMES},
        intervals={name: pooled["intervals"].get(resolve_metric_name(name, card)) for name in METRIC_NAMES},
    )
