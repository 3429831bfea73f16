"""Shrinks a DAG of tasks, and covers it with the fewest chains."""

from collections import Counter, defaultdict

import networkx as nx

from graphopt.passes.assign_streams.estimate import Tasks

_GRAINS = 200  # a cluster takes in side work up to this fraction of all the work
_ROUNDS = 3
_WINDOW = 200  # reduction and matching are superlinear, so they see this many vertices at once


def contract(tasks: Tasks) -> tuple[Tasks, list[int]]:
    """A smaller DAG with the same large branches, and each task's vertex in it."""
    grain = sum(tasks.cost) / _GRAINS
    vertex = list(range(len(tasks)))
    for _ in range(_ROUNDS):
        size = len(tasks)
        for backward in (True, False):
            clusters = _clusters(tasks, grain, backward)
            tasks, vertex = _quotient(tasks, clusters), [clusters[old] for old in vertex]
        if len(tasks) == size:
            break
    return tasks, vertex


def _clusters(tasks: Tasks, grain: float, backward: bool) -> list[int]:
    """A task joins the latest cluster among its sources, if that already follows the others.

    That adds no edge, and so no cycle. It does so if nothing else waits for that cluster, or if it
    is too light to matter.
    """
    into, out = (tasks.after, tasks.before) if backward else (tasks.before, tasks.after)
    cluster = [0] * len(tasks)
    follows: list[set[int]] = []
    open_edges: Counter[int] = Counter()
    side_work: defaultdict[int, float] = defaultdict(float)
    for task in sorted(range(len(tasks)), reverse=backward):
        homes = [cluster[source] for source in into[task]]
        home = max(homes, default=-1)
        extra = tasks.cost[task] if open_edges[home] > homes.count(home) else 0.0
        if homes and follows[home].issuperset(homes) and side_work[home] + extra <= grain:
            side_work[home] += extra
            open_edges[home] -= homes.count(home)
        else:
            home = len(follows)
            follows.append({home, *homes})
        cluster[task] = home
        open_edges[home] += len(out[task])
    return [len(follows) - 1 - each for each in cluster] if backward else cluster


def _quotient(tasks: Tasks, cluster: list[int]) -> Tasks:
    merged = Tasks([0.0] * (max(cluster) + 1))
    for task, home in enumerate(cluster):
        merged.cost[home] += tasks.cost[task]
        for user, copy in tasks.after[task].items():
            merged.link(home, cluster[user], copy)
    return merged


def chain_cover(tasks: Tasks) -> list[int]:
    """Each task's chain. Chains are numbered in the order in which they start."""
    size = len(tasks)
    previous: dict[int, int] = {}
    for start in range(0, size, _WINDOW):
        window = range(start, min(start + _WINDOW, size))
        dag: nx.DiGraph[int] = nx.DiGraph()
        dag.add_edges_from((s, task) for task in window for s in tasks.before[task] if s >= start)
        edges = sorted(nx.transitive_reduction(dag).edges)
        # A chain that ended in an earlier window may go on in this one.
        taken = {s for task in window for s in tasks.before[task] if s < start and ~s in previous}
        edges += [(s, t) for t in window for s in tasks.before[t] if s < start and s not in taken]
        pairs = nx.Graph([(~source, user) for source, user in edges])
        previous |= nx.bipartite.hopcroft_karp_matching(pairs, {~source for source, _ in edges})
    chain: list[int] = []
    count = 0
    for task in range(size):
        chain.append(chain[~previous[task]] if task in previous else count)
        count += task not in previous
    return chain
