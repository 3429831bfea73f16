"""A pass of your own: divides by a constant by multiplying with its reciprocal.

python run.py 'plugins=[examples/plugin.py]' 'pipeline=[reciprocals,fuse_transfers]'
"""

import math
from dataclasses import dataclass

import graphopt


@dataclass
class Settings:
    exact: bool = True  # only by powers of two, which changes no bit of the result
    min_elements: int = 1  # smallest tensor worth it

    def __post_init__(self):
        if self.min_elements < 1:
            raise ValueError(f"min_elements must be at least 1, not {self.min_elements}")


@graphopt.register_pass("reciprocals", Settings)
def reciprocals(graph, settings, report):
    # Ask before editing: an answer describes the graph as it was, and each edit makes it stale.
    where, context = graphopt.placement(graph), graphopt.frames(graph)
    for node in [node for node in graph if node.op == "RealDiv"]:
        values, divisor = node.inputs
        number = graphopt.constant(graph, divisor)
        if number is None or number.shape or number.dtype.name != "float32":
            continue
        if not 1e-30 < abs(number) < 1e30 or (settings.exact and abs(math.frexp(number)[0]) != 0.5):
            report.skip(node.name, "its reciprocal would be rounded", "passes.reciprocals.exact")
        elif graphopt.shapes(graph).estimated_size(values) >= settings.min_elements:
            build = graphopt.Builder(graph, node.name, where[node], context.of(node).frame)
            waits = [*node.controls, *divisor.node.controls]
            product = build.node("Mul", values, 1 / number, after=waits, fresh=True)
            report.rewrote("product", node.name)
            graph.replace({node: product})
            graphopt.retire(graph, [divisor.node])
