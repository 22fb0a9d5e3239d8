"""The dynamic graph: a unit keeps its nearest neighbours, and the others follow the current labels."""

import numpy as np
import scipy.sparse as sp

from stdyer._settings import DynamicGraph
from stdyer._utils import Array, blocks, thread_map

from ._windows import positions_among


def rewire(
    rule: DynamicGraph,
    units: Array,
    candidates: Array,
    labelled: Array,
    probabilities: Array,
    sections: Array,
    *,
    n_core: int,
    n_neighbors: int,
    rng: np.random.Generator,
) -> Array:
    """New neighbours for `units`, whose `candidates` are listed nearest first.

    `probabilities` belong to the rows `labelled`, which include the units and their `n_neighbors` nearest. The first
    `n_core` neighbours always stay. The rule decides on the others:

    - "random", the paper's: they stay if all neighbours share the unit's label, else are drawn from its domain.
    - "soft": each stays with the probability that it has the unit's label, else is drawn from the unit's domain.
    - "nearest": they are the next nearest candidates with the unit's label.
    - "fixed": they stay.
    """
    table = candidates[:, :n_neighbors].copy()
    if rule == "fixed":
        return table
    labels = np.full(len(sections) + 1, -1)  # The extra entry is the label of an empty slot.
    labels[labelled] = probabilities.argmax(axis=1)
    own = labels[units, None]
    extra = table[:, n_core:]

    if rule == "nearest":
        same = labels[candidates[:, n_core:]] == own
        order = np.argsort(~same, axis=1, kind="stable")[:, : extra.shape[1]]
        extra[:] = np.take_along_axis(np.where(same, candidates[:, n_core:], -1), order, axis=1)
        return table

    if rule == "random":
        replaced = ((labels[table] != own) & (table >= 0)).any(axis=1, keepdims=True)
    else:
        replaced = rng.random(extra.shape) > probabilities[np.searchsorted(labelled, extra), own]
    groups = sections[units].astype(np.int64) * probabilities.shape[1] + own[:, 0]
    partners = _draw_partners(groups, extra.shape[1], rng)
    np.copyto(extra, np.where(partners >= 0, units[partners], -1), where=replaced & (extra >= 0))
    return table


def _draw_partners(groups: Array, n_draws: int, rng: np.random.Generator) -> Array:
    """For each item, the positions of random other items in its group; -1 if it is alone."""
    order = np.argsort(groups, kind="stable")
    rank = np.argsort(order)[:, None]
    start = np.searchsorted(groups[order], groups)[:, None]
    size = np.searchsorted(groups[order], groups, side="right")[:, None] - start
    step = 1 + rng.integers((size - 1).clip(1), size=(len(groups), n_draws))
    return np.where(size > 1, order[start + (rank - start + step) % size], -1)


def incoming_edges(table: Array, units: Array, neighbors: Array) -> sp.csr_array:
    """The rows `units` of the transposed, row-normalised graph.

    The graph is the whole of `table`, with the rows `units` replaced by `neighbors`.
    """
    position = positions_among(units, len(table))
    wanted = position >= 0

    def edges(rows: Array, lists: Array, active: Array | bool) -> tuple[Array, Array, Array]:
        row, slot = np.divmod(np.flatnonzero(wanted.take(lists) & active), lists.shape[1])
        return position[lists[row, slot]], rows[row], 1 / (lists[row] >= 0).sum(axis=1)

    parts = [edges(units, neighbors, True)]
    parts += thread_map(
        lambda b: edges(np.arange(b.start, b.stop), table[b], ~wanted[b, None]), blocks(len(table), 2**14)
    )
    sources, targets, weights = map(np.concatenate, zip(*parts, strict=True))
    return sp.csr_array((weights.astype(np.float32), (sources, targets)), shape=(len(units), len(table)))
