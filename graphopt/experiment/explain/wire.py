"""What messages and bytes cost. A trace does not say, so these are estimates."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphopt.pass_report import Transfer

# Typical of gRPC over loopback. Where a run shows its waiting, only their proportions count.
_STEP_MS, _MESSAGE_MS, _BYTE_MS = 1.5, 0.075, 0.6e-6


@dataclass(frozen=True)
class Wire:
    message_ms: float
    byte_ms: float
    total_ms: float

    @classmethod
    def of(cls, transfers: Sequence[Transfer], total_ms: float | None = None) -> Wire:
        """Shares out `total_ms` among a step's transfers, or takes the typical costs."""
        size = sum(transfer.bytes for transfer in transfers)
        typical = _STEP_MS + len(transfers) * _MESSAGE_MS + size * _BYTE_MS
        scale = 1 if total_ms is None else total_ms / typical
        return cls(_MESSAGE_MS * scale, _BYTE_MS * scale, typical * scale if transfers else 0)

    def ms(self, transfers: Sequence[Transfer]) -> float:
        return sum(self.message_ms + transfer.bytes * self.byte_ms for transfer in transfers)
