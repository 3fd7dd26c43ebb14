"""The result type of `train` and `set_threshold`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ecam.model.model_card import ModelCard
from ecam.render.notebook import render_notebook_html
from ecam_training.reporting.report import Report

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class TrainingResult:
    """A finished model, from `train` or `set_threshold`.

    A result is path-like, so it can be passed wherever a model file can. A notebook displays its tables and reports.

    Attributes:
        path: The model file.
        card: The model card that is stored in the file.
        study: The cross-validation's report, or None without `folds`.
        test: The report on the data's test split, or None without one. Under `torchrun`, only the main process has
            either report.
    """

    path: Path
    card: ModelCard = field(repr=False)
    study: Report | None = None
    test: Report | None = None

    @property
    def report(self) -> Report | None:
        """`study` if there is one, otherwise `test`."""
        return self.study or self.test

    @property
    def tables(self) -> dict[str, "pandas.DataFrame"]:
        """The tables of `report`, if there is one, and `training`: the validation loss at each snapshot's step."""
        import pandas

        losses = pandas.DataFrame(self.card.training.validation_loss, columns=["step", "validation_loss"])
        return (self.report.tables if self.report else {}) | {"training": losses}

    @property
    def summary(self) -> str:
        """The text that the command prints: each report's summary, then the model's path and its threshold."""
        report_summaries = (report.summary for report in (self.study, self.test) if report)
        return "\n".join([*report_summaries, self._format_model_summary()])

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        losses = [{"step": step, "validation loss": loss} for step, loss in self.card.training.validation_loss]
        report_html = (report._repr_html_() for report in (self.study, self.test) if report)
        return "".join([render_notebook_html(self._format_model_summary(), {"training": losses}), *report_html])

    def _format_model_summary(self) -> str:
        card, text = self.card, f"Wrote {self.path}."
        if card.has_negative_class:
            text += f" Its threshold, {card.threshold:.3f}, is based on {card.training.threshold_description}."
        return "\n".join(filter(None, [card.training.chance_warning, text]))
