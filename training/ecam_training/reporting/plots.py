"""The report's plots, as SVG with editable text."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from ecam.model.model_card import ModelCard
from ecam_training.evaluation.comparison import Comparison
from ecam_training.evaluation.labeled_predictions import binarize_by_positive_classes, binarize_one_vs_rest
from ecam_training.evaluation.scoring import Evaluation
from ecam_training.stats.metrics import BinaryPredictions

PLOT_NAMES = "roc", "roc_by_class", "calibration", "learning"
"""The stems of the SVG files."""
_RC_PARAMS = {"svg.fonttype": "none", "svg.hashsalt": "ecam", "text.parse_math": False}
_LINE_STYLES = "-", "--", "-.", ":"  # so that curves are distinguishable in a grayscale print
_MAX_PLOTTED_CLASSES = 10
_MAX_LEGEND_LABEL_LENGTH = 40


class Plot(NamedTuple):
    """A rendered plot.

    Attributes:
        caption: The text below it on the page.
        svg: The content of its file.
    """

    caption: str
    svg: bytes


def render_plots(evaluation: Evaluation, run_name: str, comparisons: Sequence[Comparison]) -> dict[str, Plot]:
    """Render the plots that apply to an evaluation.

    Args:
        evaluation: The per-frame results.
        run_name: The evaluated model's label in the legends.
        comparisons: The runs whose ROC curves are plotted too.

    Returns:
        The plots, by a subset of `PLOT_NAMES`.
    """
    with matplotlib.rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        return {
            name: Plot(caption, _encode_svg(axes))
            for name, caption, axes in _draw_plots(evaluation, run_name, comparisons)
        }


def _draw_plots(
    evaluation: Evaluation, run_name: str, comparisons: Sequence[Comparison]
) -> Iterator[tuple[str, str, Axes]]:
    """Yield the name, the caption and the axes of each plot."""
    predictions = binarize_by_positive_classes(evaluation.frames)
    if predictions.has_roc_curve():
        other_curves = [
            (comparison.other_run.name, binarize_by_positive_classes(comparison.other_frames))
            for comparison in comparisons
        ]
        axes, caption = _draw_roc_curves([(run_name, predictions), *other_curves]), "ROC curve of the frames"
        if len(evaluation.folds) > 1 and not comparisons:
            _add_fold_roc_curves(axes, evaluation)
            caption += ", with each fold in gray"
        yield "roc", caption, axes
        caption = "Calibration. Scores are calibrated as if positive and negative frames were equally common"
        yield "calibration", caption, _draw_calibration_curve(predictions)
    if 2 < len(evaluation.card.classes) <= _MAX_PLOTTED_CLASSES:
        caption = "ROC curve of each class against the rest"
        yield "roc_by_class", caption, _draw_class_roc_curves(evaluation, comparisons)
    if cards := [card for card in evaluation.cards.values() if card.training.training_loss]:
        caption = "Learning curves. Lines are the training loss, and dots the validation loss"
        yield "learning", caption, _draw_learning_curves(cards)


def _draw_roc_curves(curves: Sequence[tuple[str, BinaryPredictions]]) -> Axes:
    """Draw each labeled curve that is defined, with a legend if there are several."""
    axes = _create_axes("1 - specificity", "Sensitivity")
    defined_curves = [(label, predictions) for label, predictions in curves if predictions.has_roc_curve()]
    for index, (_, predictions) in enumerate(defined_curves):
        line_style = _LINE_STYLES[index % len(_LINE_STYLES)]
        axes.plot(*roc_curve(predictions.is_positive, predictions.scores)[:2], line_style, linewidth=1.8)
    if len(defined_curves) > 1:
        labels = [label[:_MAX_LEGEND_LABEL_LENGTH] for label, _ in defined_curves]
        axes.legend(axes.lines, labels, loc="lower right", fontsize="small")
    return axes


def _add_fold_roc_curves(axes: Axes, evaluation: Evaluation) -> None:
    for fold_name in evaluation.folds:
        predictions = binarize_by_positive_classes([frame for frame in evaluation.frames if frame.fold == fold_name])
        if predictions.has_roc_curve():
            axes.plot(
                *roc_curve(predictions.is_positive, predictions.scores)[:2], color="0.75", linewidth=0.8, zorder=1
            )


def _draw_class_roc_curves(evaluation: Evaluation, comparisons: Sequence[Comparison]) -> Axes:
    card = evaluation.card
    curves = [(name, binarize_one_vs_rest(evaluation.frames, card, name)) for name in card.classes]
    if not card.has_negative_class:  # otherwise the `roc` plot shows the compared runs
        curves += [
            (f"{name}, {comparison.other_run.name}", binarize_one_vs_rest(comparison.other_frames, card, name))
            for comparison in comparisons
            for name in card.classes
        ]
    return _draw_roc_curves(curves)


def _draw_calibration_curve(predictions: BinaryPredictions) -> Axes:
    axes = _create_axes("Score", "Fraction of frames that are positive")
    axes.plot((0, 1), (0, 1), ":", color="0.5")
    positive_fractions, mean_scores = calibration_curve(
        predictions.is_positive, predictions.scores, n_bins=8, strategy="quantile"
    )
    axes.plot(mean_scores, positive_fractions, "o-")
    return axes


def _draw_learning_curves(cards: Sequence[ModelCard]) -> Axes:
    axes = _create_axes("Step", "Loss")
    for index, card in enumerate(cards):
        axes.plot(*zip(*card.training.training_loss, strict=True), color=f"C{index}", linewidth=0.7, alpha=0.6)
        axes.plot(*zip(*card.training.validation_loss, strict=True), "o--", color=f"C{index}")
    return axes


def _create_axes(x_label: str, y_label: str) -> Axes:
    return Figure((4, 3.6), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)


def _encode_svg(axes: Axes) -> bytes:
    assert isinstance(axes.figure, Figure)
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
