"""The first stage. A graph is a table: row i lists the neighbours of unit i, nearest first; -1 is an empty slot."""

from ._dynamic import incoming_edges, rewire
from ._islands import IslandConfig, Islands
from ._neighborhood import Graph, GraphConfig, Neighborhood, build_graph
from ._spatial import Space, nearest_among
from ._wide import WideMean, unit_spacing, wide_mean
from ._windows import order_along_layers, positions_among, reached, window_mean, with_self

__all__ = [
    "Graph",
    "GraphConfig",
    "IslandConfig",
    "Islands",
    "Neighborhood",
    "Space",
    "WideMean",
    "build_graph",
    "incoming_edges",
    "nearest_among",
    "order_along_layers",
    "positions_among",
    "reached",
    "rewire",
    "unit_spacing",
    "wide_mean",
    "window_mean",
    "with_self",
]
