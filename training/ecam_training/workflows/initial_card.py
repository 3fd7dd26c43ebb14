"""The part of a model card that the data and the options determine before training."""

from collections.abc import Sequence

from ecam.manifests.errors import DataError
from ecam.manifests.rows import index_by_normalized_name, normalize_name
from ecam.model.model_card import ModelCard, TrainingInfo
from ecam_training.data.dataset import Sample, find_dataset_warnings, select_working_height
from ecam_training.fitting.options import TrainingOptions
from ecam_training.model.initial_weights import InitialWeights

_DEFAULT_NEGATIVE_CLASSES = frozenset({"benign", "healthy", "normal", "negative", "none", "0"})
_MAX_LISTED_CLASSES = 20
_OVERLAP_CAUTION = (
    "Training started from the user's own weights. If those were trained on any test data, the scores are inflated."
)


def create_initial_card(
    samples: Sequence[Sample], options: TrainingOptions, initial_weights: InitialWeights
) -> ModelCard:
    """Create the card of a model that is about to be trained.

    Args:
        samples: The frames outside the test split.
        options: Provides the positive classes, the working height and the notes.
        initial_weights: Provides the architecture and the backbone and, for fine-tuning, the previous card.

    Returns:
        A card with the classes, the working height and the cautions, and without calibration.

    Raises:
        DataError: If there are fewer than two classes, or if the positive classes are invalid or cannot be inferred.
    """
    class_names = index_by_normalized_name(sample.row.label for sample in samples)
    classes = tuple(class_names[key] for key in sorted(class_names))
    if len(classes) < 2:
        raise DataError(
            f"training needs at least two classes outside the test split, got {', '.join(classes) or 'none'}"
        )
    if options.height != "auto":
        working_height = None if options.height == "native" else options.height
    else:
        working_height = initial_weights.card.working_height if initial_weights.card else select_working_height(samples)
    cautions = (*find_dataset_warnings(samples), *([_OVERLAP_CAUTION] if initial_weights.sha256 else []))
    return ModelCard(
        classes,
        _select_positive_classes(classes, options.positive, initial_weights.card),
        initial_weights.architecture,
        initial_weights.backbone,
        working_height,
        notes=options.notes,
        training=TrainingInfo(cautions),
    )


def _select_positive_classes(
    classes: Sequence[str], requested_classes: Sequence[str], previous_card: ModelCard | None
) -> tuple[str, ...]:
    """Return the requested classes or, by default, those that are not negative by name or in `previous_card`."""
    all_names, positive_names = set(map(normalize_name, classes)), set(map(normalize_name, requested_classes))
    if not positive_names:
        negative_names = set(_DEFAULT_NEGATIVE_CLASSES)
        if previous_card:
            negative_names.update(map(normalize_name, previous_card.classes))
            negative_names.difference_update(map(normalize_name, previous_card.positive))
        positive_names = all_names - negative_names
    needs_negative_class = bool(requested_classes) or len(all_names) == 2
    if not positive_names or not positive_names <= all_names or (positive_names == all_names and needs_negative_class):
        raise DataError(
            f"--positive must name some, but not all, of the classes {', '.join(classes[:_MAX_LISTED_CLASSES])}, "
            f"got {', '.join(requested_classes) or 'none'}"
        )
    return tuple(name for name in classes if normalize_name(name) in positive_names)
