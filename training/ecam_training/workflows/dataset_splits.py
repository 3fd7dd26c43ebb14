"""Assignment of a run's frames to training, validation and test splits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ecam.imaging.quality import get_rejection_reason, measure_frame_quality
from ecam.log import logger
from ecam.manifests.errors import DataError
from ecam.manifests.rows import TEST
from ecam.model.model_card import ModelCard
from ecam.rejection import NO_TISSUE
from ecam_training.data.dataset import Sample, count_samples_by_class
from ecam_training.data.splits import Split, create_final_split, create_folds, validate_no_leakage
from ecam_training.evaluation.scoring import validate_labels
from ecam_training.fitting.options import TrainingOptions
from ecam_training.model.initial_weights import InitialWeights
from ecam_training.workflows.initial_card import create_initial_card


@dataclass(frozen=True)
class DatasetSplits:
    """The splits of every model in a run.

    Attributes:
        card: The untrained model's card, from `create_initial_card`.
        test_samples: The user's test split, including frames that cannot be assessed.
        development_samples: All other frames, including those that cannot be assessed.
        final_split: The split of the model to deploy, without frames that cannot be assessed.
        folds: The same for each cross-validation fold, by name; empty without cross-validation.
        rejected_counts: The number of development frames that cannot be assessed, for each "LABEL, REASON".
    """

    card: ModelCard
    test_samples: list[Sample]
    development_samples: list[Sample]
    final_split: Split
    folds: dict[str, Split]
    rejected_counts: Counter[str]

    @classmethod
    def from_samples(
        cls,
        samples: Sequence[Sample],
        sources: Sequence[Path],
        options: TrainingOptions,
        initial_weights: InitialWeights,
    ) -> "DatasetSplits":
        """Check the frames' quality and split them by patient.

        Args:
            samples: All frames of the dataset.
            sources: The manifests and directories that they came from, for error messages.
            options: Provides the seed, the number of folds and the options that determine the card.
            initial_weights: What training starts from.

        Returns:
            The splits.

        Raises:
            DataError: If the labels are invalid, if a class has too few usable frames or patients, or if a patient or
                an image would leak between splits.
        """
        test_samples = [sample for sample in samples if sample.row.split == TEST]
        development_samples = [sample for sample in samples if sample.row.split != TEST]
        card = create_initial_card(development_samples, options, initial_weights)
        validate_labels(test_samples, card)
        usable_samples, rejected_counts = _filter_by_quality(development_samples, card)
        usable_test_samples, _ = _filter_by_quality(test_samples, card)
        if empty_classes := set(card.classes) - {sample.row.label for sample in usable_samples}:
            raise DataError(f"no frame of {', '.join(sorted(empty_classes))} can be assessed: {dict(rejected_counts)}")
        has_user_folds = bool(options.folds and development_samples[0].row.fold)
        validate_no_leakage([*usable_samples, *usable_test_samples], sources, by_fold=has_user_folds)
        final_split = create_final_split(usable_samples, options.seed)
        folds = create_folds(usable_samples, options.folds, options.seed) if options.folds else {}
        return cls(card, test_samples, development_samples, final_split, folds, rejected_counts)

    @property
    def fold_model_names(self) -> dict[str, str]:
        """The file stem of each fold's model, by fold name. Stems are numbered: a name may be unsafe in a path."""
        return {name: f"fold-{number}" for number, name in enumerate(self.folds, 1)}

    def log_summary(self) -> None:
        """Log the class counts at INFO level, and the cautions and the rejected frames at WARNING level."""
        card = self.card
        for name, counts in count_samples_by_class([*self.final_split.train, *self.final_split.validation]).items():
            polarity = (" (positive)" if name in card.positive else " (negative)") if card.has_negative_class else ""
            patients_text = f" of {counts['patients']} patient(s)" if "patients" in counts else ""
            logger.info("%s%s: %d frames%s", name, polarity, counts["frames"], patients_text)
        if not card.has_negative_class:
            logger.warning(
                "no class is known to be negative, so every class is a finding; "
                "pass --positive to select the classes that raise an alert"
            )
        for caution in card.training.cautions:
            logger.warning("%s", caution)
        for label_and_reason, count in self.rejected_counts.items():
            logger.warning("%d frame(s) excluded from training: %s", count, label_and_reason)


def _filter_by_quality(samples: Sequence[Sample], card: ModelCard) -> tuple[list[Sample], Counter[str]]:
    """Return the frames that pass the runtime's quality check, sorted by digest, and the counts of the others."""
    usable_samples, rejected_counts = [], Counter[str]()
    progress_bar: Iterable[Sample] = tqdm(samples, "checking quality", disable=None, leave=False)
    for sample in progress_bar:
        reason = (
            get_rejection_reason(measure_frame_quality(sample.preprocess(card.working_height)))
            if sample.field
            else NO_TISSUE
        )
        if reason:
            rejected_counts[f"{sample.row.label}, {reason}"] += 1
        else:
            usable_samples.append(sample)
    return sorted(usable_samples, key=lambda sample: sample.digest), rejected_counts
