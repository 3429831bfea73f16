"""Random graphs, on workers with GPUs. FUZZ_GRAPHS and FUZZ_SEED make a longer search."""

import os
import random
from dataclasses import replace

from graphopt.graph import ops
from scripts.benchmarks.placer import Machines
from tests.fuzz.cases import Case
from tests.fuzz.graphs import GENERAL, SPARSE
from tests.fuzz.promise import Trial
from tests.gpus.support import EVERY_SETUP, placed_both

GRAPHS = int(os.environ.get("FUZZ_GRAPHS", 6))
SEED = int(os.environ.get("FUZZ_SEED", 0))


def case(number):
    rng = random.Random(1000 * SEED + number)
    kinds, size = rng.choice([(GENERAL, 6), (SPARSE, 3), (GENERAL + SPARSE, 4)])
    steps = [(rng.choice(kinds), rng.randrange(9999)) for _ in range(size)]
    known = ("cluster.gpus=2",) if number % 2 else ()
    return Case(steps, rng.randrange(9999), known, frames=rng.random() < 0.5)


def test_random_graphs_are_placed_wherever_the_original_is():
    compared = 0
    for number in range(GRAPHS):
        trial = Trial(case(number))
        result = trial.optimize(trial.meta)
        fetches = [fetch.name for fetch in trial.fetches]
        feeds = [n.name + ":0" for n in trial.meta.graph_def.node if n.op == "Placeholder"]
        for machines in (*EVERY_SETUP, Machines(2, ps_gpus=1, soft=True)):
            graphs = trial.meta.graph_def, result.graph_def
            if both := placed_both(*graphs, replace(machines, ps=3), fetches, feeds):
                stock, ours = (len(placed.copies) for placed in both)
                # The copies inside a call that Grappler leaves are not counted.
                hides = any(node.op in ops.CALLS for node in both[0].step)
                assert ours <= stock or machines.ps_gpus or hides, (number, machines)
                compared += result.report.changed
    assert compared >= GRAPHS


def test_ops_on_the_cpu_inside_a_branch_leave_its_variable_on_the_gpu():
    trial = Trial(
        Case([("feed", 416), ("fan", 9505), ("lookup", 4879), ("call", 1375)], 237, frames=True)
    )
    graphs = trial.meta.graph_def, trial.optimize(trial.meta).graph_def
    _, ours = placed_both(*graphs, Machines(2, ps=3, ps_gpus=1, soft=True))
    assert "GPU" in ours.devices["v"]
