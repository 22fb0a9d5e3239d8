"""A tissue's graph, and the size of its neighbourhoods."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from stdyer._input import Layout, Tissue
from stdyer._settings import MAX_NEIGHBORS, Settings
from stdyer._utils import Array, Config, blocks, put_rows, thread_map

from ._islands import Islands
from ._spatial import PATCH_UNITS, Space, user_table
from ._windows import window_mean, with_self


@dataclass(frozen=True)
class GraphConfig(Config):
    """The constants of the graph."""

    # The numbers of neighbours to choose from. The smallest is also the finest view, which keeps small domains sharp.
    sizes: tuple[int, ...] = (4, 6, 8, 12, 18)
    # An edge this many times longer than the usual reach of a neighbourhood crosses a gap in the tissue.
    gap: float = 3.0
    tolerated_blur: float = 0.25
    max_signal_loss: float = 0.12
    candidates_per_neighbor: int = 3


@dataclass(frozen=True)
class Graph:
    """Each unit's `neighbors`. `space` can find more, unless the user's own graph or radius has fixed them.

    `radius` is the user's, where it holds too many units to list them. Units on different `sides` are never
    averaged together.
    """

    neighbors: Array
    layout: Layout
    space: Space | None = None
    radius: float | None = None
    sides: Array | None = None

    @property
    def order(self) -> Array:
        """All units, with near ones together where that is known. Work in this order finds its windows in the cache."""
        return np.arange(len(self.neighbors)) if self.space is None else self.space.order

    def by_patches(self, function: Callable[[Array], None], wanted: Array | None = None) -> None:
        """Call `function` in threads on patches of near units, which cover all units or those that are `wanted`."""
        order = self.order if wanted is None else self.order[wanted[self.order]]
        thread_map(function, (order[block] for block in blocks(len(order), PATCH_UNITS)))

    @property
    def width(self) -> int:
        """The most neighbours that a unit has."""
        return self.neighbors.shape[1]

    @property
    def parts(self) -> Layout:
        """The layout, in which each side has sections of its own."""
        if self.sides is None:
            return self.layout
        sections = self.layout.sections.astype(np.int64) * (int(self.sides.max()) + 1) + self.sides
        return replace(self.layout, sections=sections)

    def windows(self, units: Array, width: int | None = None) -> Array:
        """Each of `units`, followed by its nearest `width` neighbours."""
        return with_self(units, self.neighbors.take(units, axis=0)[:, :width])

    def mean(self, values: Array, units: Array, width: int | None = None) -> Array:
        """The profiles of `units`: the mean of `values` in their windows."""
        return window_mean(values, self.windows(units, width))

    def smooth(self, values: Array, width: int | None = None, wanted: Array | None = None) -> Array:
        """The profile of every unit, or of those that are `wanted` and zeros for the others."""
        profiles = np.zeros(values.shape, values.dtype)

        def average(rows: Array) -> None:
            put_rows(profiles, rows, self.mean(values, rows, width))

        self.by_patches(average, wanted)
        return profiles

    def within(self, labels: Array) -> "Graph":
        """Without the edges between units whose `labels` differ."""
        neighbors, small = np.empty_like(self.neighbors), labels.astype(np.min_scalar_type(labels.max()))

        def cut(rows: slice) -> None:
            neighbors[rows] = np.where(small.take(self.neighbors[rows]) == small[rows, None], self.neighbors[rows], -1)

        thread_map(cut, blocks(len(labels), PATCH_UNITS))
        sides = labels if self.sides is None else labels * (int(self.sides.max()) + 1) + self.sides
        return replace(self, neighbors=neighbors, sides=sides)

    def around(self, islands: Islands, factors: Array) -> "Graph":
        """Without the edges that cross the shore of an island. The `factors` lose what has spilled over it."""
        if not len(islands.biases):
            return self
        sides = islands.sides(factors, self.neighbors)
        islands.remove_spill(factors, self.neighbors, sides)
        return self.within(sides)

    def drop_edges_to(self, dropped: Array) -> None:
        """Let no unit have one of the `dropped` as a neighbour."""
        if dropped.any():
            for rows in blocks(len(dropped)):
                self.neighbors[rows][dropped[self.neighbors[rows]]] = -1


def build_graph(tissue: Tissue, settings: Settings, config: GraphConfig) -> Graph:
    """The user's graph, or else the widest one that the settings allow."""
    source, layout = tissue.source, tissue.layout
    if tissue.user_graph is not None:
        return Graph(user_table(tissue.user_graph, layout, str(source.connectivity_key)), layout)
    width = settings.n_neighbors or max(config.sizes)
    if settings.radius is not None:
        space = Space(layout, width, config.gap, radius=settings.radius, stack=source.stack)
        # A network that reads genes has no use for wide means of the factors.
        if settings.reads_genes or space.typical_count() <= MAX_NEIGHBORS:
            return Graph(space.table(), layout)
    space = Space(layout, width, config.gap, stack=source.stack)
    return Graph(space.table(), layout, space, settings.radius)


@dataclass(frozen=True)
class Neighborhood:
    """How many neighbours a model reads, and the `width` of its wide view in spacings of the units, or 0."""

    config: GraphConfig
    size: int
    width: float = 0.0

    @classmethod
    def fit(cls, graph: Graph, values: Array, units: Array, settings: Settings, config: GraphConfig) -> "Neighborhood":
        """The largest neighbourhood that predicts the `values` of `units` nearly as well as the best one does.

        A larger neighbourhood removes more noise, until it starts to blur the structures. Noisy data tolerates more.
        """
        if graph.space is None or settings.n_neighbors is not None:
            return cls(config, graph.width)
        sizes, own = np.array(config.sizes), values[units]
        errors = np.array([((own - window_mean(values, graph.neighbors[units, :size])) ** 2).mean() for size in sizes])
        errors /= (own**2).mean() + 1e-12
        noise = errors.min()
        allowed = noise + min(config.tolerated_blur * noise**3, config.max_signal_loss * abs(1 - noise))
        return cls(config, int(sizes[errors <= allowed].max()))

    @property
    def n_nearest(self) -> int:
        """The neighbours in the finest view."""
        return min(self.config.sizes)

    def narrow(self, graph: Graph) -> Graph:
        """`graph`, cut to this size."""
        if graph.space is None or graph.width == self.size:
            return graph
        return replace(graph, neighbors=np.ascontiguousarray(graph.neighbors[:, : self.size]))

    def candidates(self, graph: Graph, units: Array, dropped: Array) -> Array:
        """A wider circle around each of `units`, which begins with its neighbours."""
        if graph.space is None:
            return graph.neighbors[units]
        wider = graph.space.nearest(units, self.config.candidates_per_neighbor * graph.width)[:, graph.width :]
        apart = False if graph.sides is None else graph.sides[wider] != graph.sides[units, None]
        return np.hstack([graph.neighbors[units], np.where(dropped[wider] | apart, -1, wider)])
