"""Spatial graphs as tables: row i lists the neighbours of unit i, nearest first, and -1 marks an empty slot."""

from ._dynamic import DynamicGraph, incoming_edges, rewire
from ._spatial import MAX_NEIGHBORS, Space, nearest_among, user_table
from ._windows import choose_n_neighbors, positions_among, steer, window_mean, with_self

__all__ = [
    "MAX_NEIGHBORS",
    "DynamicGraph",
    "Space",
    "choose_n_neighbors",
    "incoming_edges",
    "nearest_among",
    "positions_among",
    "rewire",
    "steer",
    "user_table",
    "window_mean",
    "with_self",
]
