"""How much of what a step changed can be compared.

NaN equals NaN in a comparison, so a value that the stock step turns into NaN, or lets overflow,
would agree whatever was done to the graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphopt.errors import VerificationError
from graphopt.experiment.tolerance import Change, is_float, same

_MOST_THRESHOLDS = 256  # of a metric


class Unverifiable(VerificationError):
    """The stock step gives nothing to check against, which says nothing of the optimized one."""


@dataclass
class Coverage:
    """Counts of values over the steps so far. Every value of a fetch counts as changed."""

    changed: int = 0
    compared: int = 0
    not_finite: dict[str, None] = field(default_factory=dict)  # the labels that hold the rest

    def add(self, stock: Mapping[str, Change], number: int) -> None:
        """Refuses a step of which over half cannot be compared."""
        counts = {label: _count(change) for label, change in stock.items()}
        # These are also judged apart, or a large fetch could outweigh a model that has diverged.
        weights = [label for label, change in stock.items() if _holds_weights(change)]
        # Where no result is a number either, what is left of the weights' change is only decay.
        results = [c.after for c in stock.values() if c.before is None and is_float(c.after)]
        is_lost = bool(results) and not any(np.isfinite(each).any() for each in results)
        for labels, allowed in ((counts, 0.5), (weights, 0 if is_lost else 0.5)):
            changed = sum(counts[label][0] for label in labels)
            hidden = {label: counts[label][1] for label in labels if counts[label][1]}
            if sum(hidden.values()) > allowed * changed:
                raise Unverifiable(
                    f"the stock graph turns {sum(hidden.values()):,} of the {changed:,} values "
                    f"that step {number + 1} changes into NaN or infinity, most of all in "
                    f"{max(hidden, key=hidden.__getitem__)}. That leaves too little to compare; "
                    "check the model, or give it real batches"
                )
        for label, (changed, masked) in counts.items():
            self.changed += changed
            self.compared += changed - masked
            if masked:
                self.not_finite[label] = None


def _holds_weights(change: Change) -> bool:
    """Single values and short vectors may be rates, counters and metrics."""
    after = change.after
    is_large = after.size > (1 if after.ndim > 1 else _MOST_THRESHOLDS)
    return change.before is not None and is_float(after) and is_large


def _count(change: Change) -> tuple[int, int]:
    """The values that the step changed, and those of them that cannot be compared."""
    before, after = change.before, change.after
    fresh = before is None or before.shape != after.shape
    changed = after if fresh else after[~same(change.start(), after)]
    if not is_float(after):
        return changed.size, 0
    if not changed.size and np.isnan(after).all():  # no write to it could show
        return after.size, after.size
    finite = np.isfinite(changed)
    if before is None and finite.any():  # infinities among a fetch's numbers are a mask
        return changed.size, int(np.isnan(changed).sum())
    return changed.size, int((~finite).sum())
