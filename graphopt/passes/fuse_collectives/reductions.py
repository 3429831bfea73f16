"""Several dense all-reduces as one vector."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from graphopt.analysis.collectives import DATA
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_collectives.signature import SIGNED_SUM, Link


class Sums:
    """`flats` are the vectors to be summed over the replicas, once `waits` have run."""

    def __init__(self, link: Link, reduces: Sequence[Node]) -> None:
        self._link = link
        self._given: dict[Tensor, Tensor] = {}  # by the result that it becomes
        self.flats: list[Tensor] = []
        self.waits: list[Node] = []
        for reduce in reduces:
            if pack := _pack(link.device.graph, reduce):
                self._given |= pack
                self.flats += pack.values()
                self.waits += [*reduce.inputs[DATA].node.controls, *next(iter(pack)).node.controls]
            else:
                self._given[reduce.output()] = reduce.inputs[DATA]
                self.flats.append(link.device("Reshape", reduce.inputs[DATA], [-1]))

    def split(self, total: Tensor, *extra: Tensor) -> list[Tensor]:
        """The sum of each of `flats` and `extra`, from the start of `total`."""
        flats, build = [*self.flats, *extra], self._link.device
        sizes = self._link.host.concat([*build.node("ShapeN", flats).outputs, [-1]])
        return build.split(total, sizes, len(flats) + 1)[:-1]

    def results(self, pieces: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """What replaces each result."""
        build, results = self._link.device, {}
        for (old, source), piece in zip(self._given.items(), pieces, strict=True):
            is_flat = old.node.op == "SplitV"
            results[old] = piece if is_flat else build("Reshape", piece, build("Shape", source))
        return results


def reduce_together(
    link: Link, sums: Sums, after: Sequence[Node], plan: NDArray[np.int32], is_first: bool
) -> tuple[list[Tensor], Node]:
    """Each sum, and the node after which all have arrived."""
    build = link.device
    # A sum of zeros is exact in any dtype, so each bit goes beside its complement.
    bits = np.unpackbits(np.concat([plan, ~plan]).view(np.uint8)).astype(bool)
    own = build.constant(bits, sums.flats[0].dtype)
    total = link.send_signed(build.concat([*sums.flats, own]), SIGNED_SUM, after)
    *pieces, plans = sums.split(build("Reshape", total, [-1]), own)
    if not is_first:  # one check is enough, and makes a GPU wait for its host
        return pieces, total.node
    end = link.require_equal(link.host("NotEqual", plans, 0), bits)
    return build.node("IdentityN", pieces, after=[end]).outputs, end


def _pack(graph: Graph, reduce: Node) -> dict[Tensor, Tensor] | None:
    """The vectors that tf.distribute joined for it, by their results. Joining these instead of
    their concatenation saves two copies of the dense gradients."""
    concat, users = reduce.inputs[DATA].node, graph.consumers(reduce.output())
    if concat.op != "ConcatV2" or [user.op for user in users] != ["SplitV"]:
        return None
    flats, (split,) = concat.inputs[:-1], users
    sizes = split.inputs[1].node
    is_pack = (
        sizes.op == "Pack"
        and len(sizes.inputs) == len(flats)
        and all(size.node.op == "Prod" for size in sizes.inputs)
        and all(flat.node.op == "Reshape" for flat in flats)
    )
    return dict(zip(split.outputs, flats, strict=True)) if is_pack else None
