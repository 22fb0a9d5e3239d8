"""Nearest neighbours in space."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree

from stdyer._input import Layout
from stdyer._settings import MAX_NEIGHBORS
from stdyer._utils import Array, blocks, group_rows, kd_tree, subsample, thread_map

TILE_UNITS = 40_000
# This many near units, with their windows, fit in a processor's cache.
PATCH_UNITS = 8192
_N_PROBES = 1000


@dataclass(frozen=True)
class _Section:
    rows: Array  # In the order of the tree, in which near units follow each other.
    pool: Array  # The rows that may be neighbours: the section's own first, then those of adjacent ones in a stack.
    tree: KDTree
    max_length: float


class Space:
    """Finds up to `n_neighbors` for each unit, never across a `gap`, and across sections only in a stack."""

    def __init__(
        self, layout: Layout, n_neighbors: int, gap: float, *, radius: float | None = None, stack: bool = False
    ) -> None:
        self.n_neighbors = n_neighbors
        self.coords = _break_ties(layout.coords[:, :2] if stack else layout.coords)
        self._section_of = layout.sections
        rows = layout.rows()
        if stack:
            _check_overlap(self.coords, rows, layout.section_names)

        def index(position: int) -> _Section:
            own = rows[position]
            if len(own) > n_neighbors and all((axis[own] == axis[own[0]]).all() for axis in layout.coords.T):
                name = layout.section_names[position]
                raise ValueError(f"All {len(own)} units of section {name!r} lie at one point. Give their positions.")
            adjacent = [rows[other] for other in (position - 1, position + 1) if stack and 0 <= other < len(rows)]
            pool = np.concatenate([own, *adjacent])
            tree = kd_tree(self.coords.take(pool, axis=0))
            return _Section(
                own[tree.indices[tree.indices < len(own)]].astype(np.int32),
                pool,
                tree,
                radius or gap * _reach(tree, n_neighbors),
            )

        self._sections = thread_map(index, range(len(rows)))
        self._radius = radius
        self.order = np.concatenate([section.rows for section in self._sections])

    def table(self) -> Array:
        """The neighbours of every unit, from squidpy. It is called tile by tile, which bounds time and memory."""
        with warnings.catch_warnings():
            # squidpy takes a second to import, and warns about its own docstrings and dependencies.
            warnings.simplefilter("ignore")
            from squidpy.gr.neighbors import KNNBuilder

        width = self.n_neighbors
        if self._radius is not None:
            width = self._widest_within_radius()
        table = np.full((len(self.coords), width), -1, np.int32)

        def fill(tile: tuple[Array, Array, float]) -> None:
            core, margin, max_length = tile
            rows = np.concatenate([core, margin])
            k = min(width, len(rows) - 1)
            if k == 0:
                return
            distances = KNNBuilder(n_neighs=k).build_graph(self.coords.take(rows, axis=0))[1]
            # squidpy stores a zero for each unit's edge to itself, and orders rows by index.
            found, lengths = (part.reshape(len(rows), -1) for part in (distances.indices, distances.data))
            for block in blocks(len(core), PATCH_UNITS):
                own = np.arange(block.start, block.stop)[:, None]
                lengths[block][found[block] == own] = np.inf
                order = np.argsort(lengths[block], axis=1)[:, :k] + own * found.shape[1]
                table[core[block], :k] = np.where(lengths.take(order) <= max_length, rows.take(found.take(order)), -1)

        thread_map(
            fill,
            (
                (core, margin, section.max_length)
                for section in self._sections
                for core, margin in self._tiles(section.rows, section.pool[len(section.rows) :], section.max_length)
            ),
        )
        return table

    def nearest(self, units: Array, k: int) -> Array:
        """The `k` nearest neighbours of a few units."""
        table = np.full((len(units), k), -1, np.int32)
        for code, section in enumerate(self._sections):
            here = self._section_of[units] == code
            points, bound = self.coords[units[here]], section.max_length
            found = section.tree.query(points, k + 1, distance_upper_bound=bound, workers=-1)[1]
            table[here] = np.append(section.pool, -1)[found[:, 1:]]
        return table

    def typical_count(self) -> float:
        """The usual number of other units within the radius."""
        section = max(self._sections, key=lambda section: len(section.rows))
        probes = self.coords[subsample(section.pool[: len(section.rows)], 200, np.random.default_rng(0))]
        distances = section.tree.query(probes, 2 * MAX_NEIGHBORS, distance_upper_bound=section.max_length)[0]
        return float(np.median(np.isfinite(distances).sum(axis=1) - 1))

    def _widest_within_radius(self) -> int:
        counts = np.concatenate(
            [s.tree.query_ball_point(self.coords[s.rows], s.max_length, return_length=True) - 1 for s in self._sections]
        )
        if counts.max() == 0 or np.median(counts) > MAX_NEIGHBORS:
            raise ValueError(
                f"`radius={self._radius}` gives a typical unit {np.median(counts):.0f} neighbours, and 1 to "
                f"{MAX_NEIGHBORS} are supported. Give the radius in the units of the coordinates."
            )
        return min(int(counts.max()), MAX_NEIGHBORS)

    def _tiles(self, core: Array, margin: Array, reach: float) -> Iterator[tuple[Array, Array]]:
        """Halve `core` until it is small. Each part comes with all other units within `reach` of it."""
        if len(core) <= TILE_UNITS:
            yield core, margin
            return
        axis = self.coords[:, np.ptp(self.coords[core[::64]], axis=0).argmax()]
        along, margin_along = axis[core], axis[margin]
        cut = np.median(along)
        for side in (1, -1):
            inside = along <= cut if side == 1 else along > cut
            beside = core[~inside & (side * (along - cut) <= reach)]
            kept = margin[side * (margin_along - cut) <= reach]
            yield from self._tiles(core[inside], np.concatenate([kept, beside]), reach)


def nearest_among(coords: Array, sections: Array, k: int) -> Array:
    """A table of the `k` nearest among a sample of units, at any distance within a section."""
    table = np.full((len(coords), k), -1, np.int32)
    for rows in filter(len, group_rows(sections)):
        found = kd_tree(coords[rows]).query(coords[rows], k + 1, workers=-1)[1]
        table[rows] = np.append(rows, -1)[found[:, 1:]]
    return table


def user_table(graph: sp.csr_array, layout: Layout, key: str) -> Array:
    """The user's own graph as a table, without self-loops and edges between sections."""
    rows, columns = graph.nonzero()
    kept = (rows != columns) & (layout.sections[rows] == layout.sections[columns])
    rows, columns = rows[kept], columns[kept]
    degrees = np.bincount(rows, minlength=graph.shape[0])
    if not 0 < degrees.max() <= MAX_NEIGHBORS:
        raise ValueError(
            f"`obsp[{key!r}]` has {len(rows)} edges, and at most {degrees.max()} from one unit; 1 to {MAX_NEIGHBORS} "
            "are supported. Rebuild the graph, or leave `connectivity_key` out."
        )
    order = np.lexsort((np.linalg.norm(layout.coords[rows] - layout.coords[columns], axis=1), rows))
    table = np.full((graph.shape[0], degrees.max()), -1, np.int32)
    table[np.arange(table.shape[1]) < degrees[:, None]] = columns[order]
    return table


def _break_ties(coords: Array) -> Array:
    """Move each unit by a tiny fixed amount, so that rounding never decides among equally distant neighbours."""
    centred = coords - np.median(coords[:: max(1, len(coords) // 10_000)], axis=0)
    spread = np.abs(centred[:: max(1, len(coords) // 10_000)]).mean() or np.abs(centred).max()
    jitter = np.random.default_rng(0).random(coords.shape)
    jitter *= 1e-4 * spread / np.sqrt(len(coords))
    centred += jitter
    return centred


def _reach(tree: KDTree, k: int) -> float:
    """The usual distance to the `k`-th neighbour."""
    probes = subsample(tree.data, _N_PROBES, np.random.default_rng(0))
    return float(np.median(tree.query(probes, [min(k + 1, tree.n)])[0]))


def _check_overlap(coords: Array, rows: list[Array], names: list[str]) -> None:
    for (name, lower), (next_name, upper) in pairwise(zip(names, rows, strict=True)):
        small, large = sorted((lower, upper), key=len)
        tree = kd_tree(coords[large])
        probes = coords[subsample(small, _N_PROBES, np.random.default_rng(0))]
        share = (tree.query(probes)[0] <= 1.5 * _reach(tree, 6)).mean()
        if share < 0.1:
            raise ValueError(
                f"`stack=True` needs sections that lie on top of each other, but {name!r} and {next_name!r} overlap "
                f"by {share:.0%}. Run `stdyer.pp.align_sections` and pass `spatial_key='spatial_aligned'`."
            )
