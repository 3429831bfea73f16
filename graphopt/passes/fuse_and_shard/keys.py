"""Where a table's rows are stored, and the range of keys that stands for them in a route."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from graphopt.analysis.joining import sums_in_any_order
from graphopt.graph.devices import Device
from graphopt.graph.node import Tensor

INT32_MAX = 2**31 - 1

Kind = tuple[str, tuple[int, ...]]  # a dtype and a row shape


@dataclass(frozen=True)
class Slot:
    """A variable, as one stage reads or writes it."""

    key: Hashable
    device: Device
    dtype: Any
    row: tuple[int, ...]
    is_new: bool = False  # a new variable may hold other tables' rows too

    @property
    def kind(self) -> Kind:
        return self.dtype.name, self.row


@dataclass(frozen=True)
class Span:
    """Rows of a part from `start` on, which are in `slot` from `offset` on."""

    part: int
    start: int
    slot: Slot
    offset: int


@dataclass(eq=False)
class Table:
    name: str
    layout: str
    part_rows: tuple[int, ...]
    spans: tuple[Span, ...]
    ids: list[Tensor]

    @property
    def kind(self) -> Kind:
        return self.spans[0].slot.kind

    @property
    def modulus(self) -> int:
        return len(self.part_rows) if self.layout == "mod" else 1

    @property
    def may_reorder(self) -> bool:
        return len(self.ids) == 1 or sums_in_any_order(self.spans[0].slot.dtype)

    @functools.cached_property
    def _may_grow(self) -> bool:
        """A restore can give a variable more rows than it declares, and ids then reach them."""
        by_declared_rows = self.layout == "range" and len(self.part_rows) > 1
        return not by_declared_rows and not any(span.slot.is_new for span in self.spans)

    @functools.cached_property
    def capacity(self) -> int:
        """The most rows that a part can have."""
        most = max(self.part_rows)
        return (INT32_MAX if most <= INT32_MAX else 1 << 48) if self._may_grow else most

    @property
    def id_limit(self) -> int:
        """Ids below it reach no other table. A variable that may grow checks its own rows."""
        return self.capacity * len(self.part_rows) if self._may_grow else sum(self.part_rows)

    @functools.cached_property
    def part_starts(self) -> list[int]:
        """The first key of each part, and then the end."""
        is_padded = self._may_grow or self.layout == "mod"
        lengths = [self.capacity if is_padded else rows for rows in self.part_rows]
        return [0, *itertools.accumulate(lengths)]


Listed = tuple[Table, Tensor]  # one of a table's lists of ids
