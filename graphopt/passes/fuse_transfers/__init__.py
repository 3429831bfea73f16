"""Sends the small tensors that go the same way at about the same time as one message."""

from dataclasses import dataclass

from graphopt.config.checks import at_least, one_of, within

MAX_PACK_BYTES = 1 << 30  # well below the 2 GiB that one gRPC message can hold


@dataclass
class Settings:
    min_tensors: int
    max_bytes: int
    bucket_bytes: int
    cast: str | None

    def __post_init__(self) -> None:
        at_least("passes.fuse_transfers.min_tensors", self.min_tensors, 1)
        at_least("passes.fuse_transfers.max_bytes", self.max_bytes, 0)
        within("passes.fuse_transfers.bucket_bytes", self.bucket_bytes, 1, MAX_PACK_BYTES)
        if self.cast is not None:
            one_of("passes.fuse_transfers.cast", self.cast, ["bfloat16", "float16"])
