"""Device names, which may leave any field open."""

import functools
from typing import NamedTuple

import tensorflow as tf

from graphopt.errors import GraphError


class Device(NamedTuple):
    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    number: int | None = None

    @staticmethod
    @functools.cache
    def parse(name: str) -> Device:
        try:
            spec = tf.DeviceSpec.from_string(name.replace(":*", ":" + _OPEN))
        except ValueError:
            raise GraphError(f"{name!r} is not a device name") from None
        fields = (spec.job, spec.replica, spec.task, spec.device_type, spec.device_index)
        return Device(*(None if str(field) == _OPEN else field for field in fields))

    def __str__(self) -> str:
        parts = zip(("job", "replica", "task"), self, strict=False)
        name = "".join(f"/{key}:{value}" for key, value in parts if value is not None)
        number = "*" if self.number is None else self.number
        return f"{name}/device:{self.type}:{number}" if self.type else name

    # A graph has few devices, and asks these of each node.

    @property
    @functools.cache  # noqa: B019
    def host(self) -> Device:
        return Device(self.job, self.replica, self.task)

    @property
    def cpu(self) -> Device:
        """CPU:0 of the same host."""
        return Device(self.job, self.replica, self.task, "CPU", 0)

    @functools.cache  # noqa: B019
    def agrees_with(self, other: Device) -> bool:
        return all(a is None or b is None or a == b for a, b in zip(self, other, strict=True))

    @functools.cache  # noqa: B019
    def filled_from(self, other: Device) -> Device:
        return Device._make(b if a is None else a for a, b in zip(self, other, strict=True))


_OPEN = "-1"  # stands in for "*", which DeviceSpec takes in some fields only
