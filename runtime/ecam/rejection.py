"""The result type for a frame that cannot be assessed, and the reasons for it."""

from dataclasses import dataclass

NO_TISSUE = "no tissue in view"
UNCLEAR_FIELD = "unclear field"
TOO_DARK = "too dark"
WASHED_OUT = "washed out"
BLURRED = "blurred"
NO_SIGNAL = "no signal"
UNFAMILIAR = "unfamiliar"


@dataclass(frozen=True)
class Rejection:
    """Returned by a processing step, in place of its result, for a frame that cannot be assessed.

    Attributes:
        reason: One of this module's constants. It becomes `Prediction.reason`.
    """

    reason: str
