"""One all-reduce in place of several."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from graphopt.analysis.collectives import DATA
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_collectives.signature import SIGNED_SUM, Link


def reduce_together(
    link: Link,
    reduces: Sequence[Node],
    after: Sequence[Node],
    plan: NDArray[np.int32],
    is_first: bool,
) -> tuple[dict[Tensor, Tensor], Node]:
    """What replaces each result, and the node after which all have arrived."""
    build, graph = link.device, link.device.graph
    given: dict[Tensor, Tensor] = {}  # by the result that it becomes
    flats: list[Tensor] = []
    for reduce in reduces:
        if pack := _pack(graph, reduce):
            given |= pack
            flats += pack.values()
            after = [*after, *reduce.inputs[DATA].node.controls, *next(iter(pack)).node.controls]
        else:
            given[reduce.output()] = reduce.inputs[DATA]
            flats.append(build("Reshape", reduce.inputs[DATA], [-1]))
    # A sum of zeros is exact in any dtype, so each bit goes beside its complement.
    bits = np.unpackbits(np.concat([plan, ~plan]).view(np.uint8)).astype(bool)
    flats.append(build.constant(bits, flats[0].dtype))
    total = build("Reshape", link.send_signed(build.concat(flats), SIGNED_SUM, after), [-1])
    sizes = link.host.concat(build.node("ShapeN", flats).outputs)
    *pieces, plans = build.split(total, sizes, len(flats))
    end = total.node
    if is_first:  # one check is enough, and makes a GPU wait for its host
        end = link.require_equal(link.host("NotEqual", plans, 0), bits)
        pieces = build.node("IdentityN", pieces, after=[end]).outputs
    results = {}
    for (old, source), piece in zip(given.items(), pieces, strict=True):
        is_flat = old.node.op == "SplitV"
        results[old] = piece if is_flat else build("Reshape", piece, build("Shape", source))
    return results, end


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
