"""The patient table: one row for each patient of a manifest, aggregated from the frame rows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from ecam.apps.batch.jobs import FileJob
from ecam.apps.batch.manifest_inputs import ListedFile
from ecam.apps.batch.planning import get_absolute_path
from ecam.apps.batch.records import CellValue
from ecam.apps.batch.result_store.schema import ERROR_PREFIX, parse_cell
from ecam.csv_io import write_csv
from ecam.errors import EcamError
from ecam.file_io import find_backup_path, write_bytes
from ecam.model.model_card import ModelCard
from ecam.postprocessing.patients import PatientAggregator

_RESULT_COLUMNS = "label", "mean_score", "max_score", "reason"
_COUNT_COLUMNS = "files", "frames", "assessed", "called_positive"
_MAX_HEADER_BYTES = 4096


def assign_patients(jobs: Sequence[FileJob], listed_files: Iterable[ListedFile]) -> list[FileJob]:
    """Set each job's patient from the manifests.

    Args:
        jobs: The files to score.
        listed_files: The manifests' rows.

    Returns:
        Copies of `jobs` with `patient` set; it is empty for a file that no manifest lists.

    Raises:
        EcamError: If a file is listed for two patients.
    """
    patients_by_path: dict[Path, str] = {}
    for listed_file in listed_files:
        first_patient = patients_by_path.setdefault(get_absolute_path(listed_file.path), listed_file.patient)
        if first_patient != listed_file.patient:
            raise EcamError(
                f"{listed_file.path} is listed for two patients, {first_patient} and {listed_file.patient}; "
                "remove one of the rows"
            )
    return [replace(job, patient=patients_by_path.get(job.path, "")) for job in jobs]


def validate_patient_table_path(path: Path) -> None:
    """Raise `EcamError` unless `path` is absent, empty or a patient table, so that no other file is overwritten."""
    if path.exists() and path.stat().st_size and not (path.is_file() and _has_patient_header(path)):
        raise EcamError(f"{path} exists and is not an ecam patients table; choose another path")


def _has_patient_header(path: Path) -> bool:
    with path.open("rb") as file:
        return b"called_positive" in file.read(_MAX_HEADER_BYTES)


@dataclass
class _PatientTotals:
    aggregator: PatientAggregator
    source_names: list[str] = field(default_factory=list)
    positive_frame_count: int = 0


class PatientTable:
    """Aggregates frame rows by patient. As in a report, a patient's label comes from the mean of the assessed frames.

    Args:
        jobs: The run's files. Those without a patient are ignored.
        listed_files: The manifests' rows. Only the frames of a video that are in its listed ranges count.
        card: The model's card.
        threshold: The score at or above which a frame or a patient is positive.
    """

    def __init__(
        self, jobs: Sequence[FileJob], listed_files: Iterable[ListedFile], card: ModelCard, threshold: float
    ) -> None:
        self._card, self._threshold = card, threshold
        self._jobs_by_source = {job.source_name: job for job in jobs if job.patient}
        self._time_ranges_by_path: dict[Path, list[tuple[float, float]]] = defaultdict(list)
        for path, _, start_s, end_s in listed_files:
            self._time_ranges_by_path[get_absolute_path(path)].append((start_s, end_s))
        self._totals_by_patient: dict[str, _PatientTotals] = {}
        for job in self._jobs_by_source.values():
            totals = self._totals_by_patient.setdefault(job.patient, _PatientTotals(PatientAggregator(card, threshold)))
            totals.source_names.append(job.source_name)

    def add_frame(self, source: str, row: Mapping[str, CellValue]) -> None:
        """Add one frame `row` of `source`, either newly scored or as text from the saved frame table."""
        if (job := self._jobs_by_source.get(source)) is None:
            return
        cells = {column.casefold(): parse_cell("" if value is None else str(value)) for column, value in row.items()}
        time_s = cells.get("time_s")
        if isinstance(time_s, float) and not any(
            start_s <= time_s < end_s for start_s, end_s in self._time_ranges_by_path[job.path]
        ):
            return
        # Rounded to the frame table's six decimals, so that a rerun that reads the saved rows gives the same result.
        numbers = {column: round(value, 6) for column, value in cells.items() if isinstance(value, float)}
        score = numbers.get("score")
        probabilities = [numbers.get(f"p_{name}".casefold(), math.nan) for name in self._card.classes]
        totals = self._totals_by_patient[job.patient]
        totals.aggregator.add_frame(score, probabilities)
        totals.positive_frame_count += score is not None and score >= self._threshold

    def write_file(self, path: Path, finished_sources: Set[str], scored_by: str) -> None:
        """Write the table. An existing file with different content is kept as `NAME.earlier-N.csv`.

        Args:
            path: The CSV file to create or replace.
            finished_sources: The sources that were scored to their end. A patient with any other source gets no label.
            scored_by: The value of the `scored_by` column.
        """
        previous_content = path.read_bytes() if path.exists() else b""
        probability_columns = (f"p_{name}" for name in self._card.classes)
        columns = "patient", *_RESULT_COLUMNS, *_COUNT_COLUMNS, *probability_columns, "scored_by"
        rows = (
            (patient, *self._compute_cells(totals, finished_sources), scored_by)
            for patient, totals in self._totals_by_patient.items()
        )
        if previous_content:
            write_bytes(backup_path := find_backup_path(path, path.suffix), previous_content)
        write_csv(path, columns, rows)
        if previous_content == path.read_bytes():
            backup_path.unlink()

    def _compute_cells(self, totals: _PatientTotals, finished_sources: Set[str]) -> tuple[CellValue, ...]:
        """Return one patient's cells between `patient` and `scored_by`."""
        aggregator, result = totals.aggregator, totals.aggregator.compute_score()
        file_count = len(totals.source_names)
        counts = file_count, aggregator.frame_count, aggregator.assessed_count, totals.positive_frame_count
        if failed_sources := [name for name in totals.source_names if name not in finished_sources]:
            reason = f"{ERROR_PREFIX}{len(failed_sources)} file(s) were not fully scored, such as {failed_sources[0]}"
        elif result is None:
            reason = "no frame could be assessed"
        elif result.label is None:
            reason = f"{ERROR_PREFIX}the frame table lacks the `p_CLASS` values; delete it and run this again"
        else:
            return result.label, result.score, aggregator.max_score, None, *counts, *result.probabilities
        return None, None, None, reason, *counts, *[None] * len(self._card.classes)
