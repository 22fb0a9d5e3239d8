"""The geometry of labelled points: their Voronoi cells, fenced in by ghost points around the tissue."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse as sp
import shapely
from scipy.sparse.csgraph import connected_components
from scipy.spatial import Delaunay, KDTree

from stdyer._utils import Array, kd_tree, subsample

GHOST = -2
_N_AROUND = 8
# Cells that share less border than this, in spacings, touch at a point.
_POINT = 0.02


def typical_spacing(tree: KDTree) -> float:
    """The usual distance to the sixth neighbour: one step on a hexagonal grid, and more among scattered cells."""
    probes = subsample(tree.data, 2000, np.random.default_rng(0))
    reach = tree.query(probes, [min(7, tree.n)])[0]
    return float(np.median(reach) or reach.max() or np.ptp(tree.data, axis=0).max() or 1)


def dot_diameter(tree: KDTree) -> float:
    """At which spots on a grid just touch, and scattered cells overlap a little."""
    nearest = np.median(tree.query(subsample(tree.data, 2000, np.random.default_rng(0)), [min(2, tree.n)])[0])
    return float(max(0.95 * nearest, 0.62 * typical_spacing(tree)))


@dataclass(frozen=True)
class Mosaic:
    """The connected pieces of each label in one section, and the edges of their borders.

    Attributes
    ----------
    pieces, labels
        The piece of each point, and the label of each piece.
    surround
        The piece of ghosts that lies around the tissue, and not in its holes.
    corners
        The positions at which edges meet.
    edges
        Each edge's first and last corner. It is listed for each side that is tissue, and runs with that on its left.
    inside, outside
        The pieces on its left and on its right.
    """

    points: Array
    spacing: float
    pieces: Array
    labels: Array
    surround: int
    corners: Array
    edges: Array
    inside: Array
    outside: Array

    @classmethod
    def of(cls, points: Array, labels: Array) -> "Mosaic":
        """Of flat `points`. The label -1 is tissue like any other."""
        tree = kd_tree(points)
        spacing, centre = typical_spacing(tree), points.mean(axis=0)
        ghosts = _ghosts(tree, spacing)
        needed, stand_ins = _sites_at_borders(tree, labels, ghosts)
        sites = np.vstack([points[needed], ghosts]) - centre
        # Voronoi diagrams are ill-defined where sites coincide or share a circle, as they do on grids.
        sites += np.random.default_rng(0).uniform(-1e-3, 1e-3, sites.shape) * spacing
        site_labels = np.append(labels[needed], np.full(len(ghosts), GHOST))

        # scipy lists a triangle's sites anticlockwise, and its neighbours opposite to them.
        triangles = Delaunay(sites)
        corners = _circumcentres(sites[triangles.simplices])
        left, right = (np.roll(triangles.simplices, shift, axis=1).ravel() for shift in (-1, -2))
        edges = np.column_stack([triangles.neighbors.ravel(), np.repeat(np.arange(len(corners)), 3)])
        lengths = np.linalg.norm(corners[edges[:, 0]] - corners[edges[:, 1]], axis=1)
        joined = (site_labels[left] == site_labels[right]) & (
            (lengths > _POINT * spacing) | (site_labels[left] == GHOST)
        )
        links = sp.coo_array((np.ones(joined.sum(), bool), (left[joined], right[joined])), (len(sites),) * 2)
        n_pieces, pieces = connected_components(links, directed=False)
        piece_labels = np.empty(n_pieces, np.int64)
        piece_labels[pieces] = site_labels
        border = (pieces[left] != pieces[right]) & (site_labels[left] != GHOST)
        sides = pieces[left[border]], pieces[right[border]]
        surround = pieces[sites[:, 0].argmin()]
        return cls(points, spacing, pieces[stand_ins], piece_labels, surround, corners + centre, edges[border], *sides)

    @cached_property
    def lengths(self) -> Array:
        """Of the edges."""
        return np.linalg.norm(self.corners[self.edges[:, 0]] - self.corners[self.edges[:, 1]], axis=1)

    @cached_property
    def _triangles(self) -> tuple[Array, Array, Array]:
        """The ends of each edge as seen from a corner of its piece, and the signed area that they span."""
        origins = np.zeros((len(self.labels), 2))
        origins[self.inside] = self.corners[self.edges[:, 0]]
        first, last = (self.corners[end] - origins[self.inside] for end in self.edges.T)
        return first, last, (first[:, 0] * last[:, 1] - first[:, 1] * last[:, 0]) / 2

    def total(self, values: Array) -> Array:
        """The sum of the edges' `values` for each piece."""
        return np.bincount(self.inside, values, len(self.labels))

    @property
    def areas(self) -> Array:
        """Of the pieces."""
        return self.total(self._triangles[2])

    @property
    def elongations(self) -> Array:
        """For each piece, the long axis over the short one of the ellipse with the same second moments."""
        first, last, spans = self._triangles
        areas, both = self.total(spans).clip(1e-300), first + last
        x, y = (self.total(spans * both[:, axis]) / 3 / areas for axis in (0, 1))
        xx, xy, yy = (
            self.total(spans * sum(end[:, i] * end[:, j] for end in (first, last, both))) / 12 / areas - centre
            for i, j, centre in ((0, 0, x * x), (0, 1, x * y), (1, 1, y * y))
        )
        mean, spread = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
        return np.sqrt((mean + spread).clip(0) / (mean - spread).clip(1e-300))

    @property
    def perimeters(self) -> Array:
        """Of the pieces."""
        return self.total(self.smooth_lengths)

    @cached_property
    def smooth_lengths(self) -> Array:
        """Each edge's part of a border from which the zigzag of single cells has been smoothed."""
        following = self._following
        before, ends = np.argsort(following), self.corners[self.edges[:, 0]]
        ring, rough = self._rings(), self.lengths
        # Small rings would shrink to nothing, so they are smoothed less.
        rate = (np.bincount(ring, rough)[ring, None] / (12 * self.spacing)).clip(max=1) ** 2 / 4
        for _ in range(4):
            ends = ends + rate * (ends[before] + ends[following] - 2 * ends)
        return np.linalg.norm(ends[following] - ends, axis=1)

    def _rings(self) -> Array:
        """The number of each edge's closed line."""
        steps = np.arange(len(self.edges)), self._following
        return connected_components(sp.coo_array((np.ones(len(self.edges)), steps)), directed=False)[1]

    @cached_property
    def _following(self) -> Array:
        """The next edge along each one's ring. Three cells meet at a corner, so a piece passes it only once."""
        starts, ends = (self.inside.astype(np.int64) * len(self.corners) + corner for corner in self.edges.T)
        return pd.Index(starts).get_indexer(ends)

    def polygons(self) -> Array:
        """One for each piece; None for the ghosts."""
        following, order, rings = self._following.tolist(), [], []
        for first in range(len(following)):
            edge = first
            while following[edge] >= 0:
                order.append(edge)
                rings.append(first)
                following[edge], edge = -1, following[edge]
        firsts, ring_of = np.unique(rings, return_inverse=True)
        outlines = shapely.linearrings(self.corners[self.edges[order, 0]], indices=ring_of)
        # A piece's outer ring runs anticlockwise, and must come before its holes.
        ranked = np.lexsort((-np.bincount(ring_of, self._triangles[2][order]), self.inside[firsts]))
        polygons = np.full(len(self.labels), None, object)
        return shapely.polygons(outlines[ranked], indices=self.inside[firsts][ranked], out=polygons)

    def shapes(self) -> dict[int, shapely.Geometry]:
        """All the pieces of each label that is not negative."""
        polygons, shapes = self.polygons(), {}
        for label in np.unique(self.labels[self.labels >= 0]):
            own = polygons[self.labels == label]
            shape = own[0] if len(own) == 1 else shapely.multipolygons(own)
            is_valid = shapely.is_valid(shape)
            shapes[int(label)] = shape if is_valid else shapely.union_all(shapely.make_valid(own, method="structure"))
        return shapes

    def distances(self, rows: Array, label: int, include_tissue_edge: bool) -> Array:
        """From the points in `rows` to the border of `label`; NaN if it has none."""
        beyond = self.labels[self.outside]
        chosen = (self.labels[self.inside] == label) & (beyond != label) & (include_tissue_edge | (beyond != GHOST))
        if not chosen.any():
            return np.full(len(rows), np.nan)
        first, last = (self.corners[end] for end in self.edges[chosen].T)
        n_steps = np.ceil(4 * self.lengths[chosen] / self.spacing).astype(int) + 1
        edge = np.repeat(np.arange(len(n_steps)), n_steps)
        along = (np.arange(len(edge)) - (np.cumsum(n_steps) - n_steps)[edge]) / (n_steps[edge] - 1).clip(1)
        border = first[edge] + along[:, None] * (last - first)[edge]
        return kd_tree(border).query(self.points[rows], eps=0.01, workers=-1)[0]


def _circumcentres(triangles: Array) -> Array:
    b, c = ((triangles[:, corner] - triangles[:, 0]) @ [1, 1j] for corner in (1, 2))
    centres = (np.abs(b) ** 2 * c - np.abs(c) ** 2 * b) / (2j * (np.conj(b) * c).imag)
    return triangles[:, 0] + np.column_stack([centres.real, centres.imag])


def _ghosts(tree: KDTree, spacing: float) -> Array:
    """Points on a grid that surround the tissue and line its holes."""
    step = 0.7 * spacing
    origin = tree.mins - 6 * step
    height = int((tree.maxes[1] - origin[1]) / step) + 7
    seen = frontier = pd.Index(((tree.data - origin) / step).astype(np.int64) @ [height, 1]).unique()
    grown = []
    for _ in range(4):
        beside = (frontier.to_numpy()[:, None] + [1, -1, height, -height]).ravel()
        frontier = pd.Index(beside[seen.get_indexer(beside) < 0]).unique()
        seen = seen.append(frontier)
        grown.append(frontier)
    centres = origin + (np.column_stack(np.divmod(np.concatenate(grown), height)) + 0.5) * step
    return centres[np.isinf(tree.query(centres, distance_upper_bound=1.15 * spacing, workers=-1)[0])]


def _sites_at_borders(tree: KDTree, labels: Array, ghosts: Array) -> tuple[Array, Array]:
    """The points that decide the outlines, and for every point the nearest of those, which has its label."""
    points, order, k = tree.data, tree.indices, range(1, min(_N_AROUND + 1, tree.n) + 1)
    # In the tree's own order, one query finds the memory of the last one still in the cache.
    around = tree.query(points[order], k, workers=-1)[1]
    needed = np.zeros(len(points), bool)
    needed[around[(labels[around] != labels[order, None]).any(axis=1)]] = True
    needed[tree.query(ghosts, k, workers=-1)[1]] = True
    while True:
        sites, others = np.flatnonzero(needed), order[~needed[order]]
        nearest = kd_tree(np.vstack([points[sites], ghosts])).query(points[others], workers=-1)[1]
        misplaced = others[np.append(labels[sites], np.full(len(ghosts), GHOST))[nearest] != labels[others]]
        if len(misplaced) == 0:
            stand_ins = np.cumsum(needed) - 1
            stand_ins[others] = nearest
            return sites, stand_ins
        needed[misplaced] = True
