"""Outlines of labelled points: unions of Voronoi cells, fenced in by ghost points around the tissue."""

import numpy as np
import shapely
from scipy.spatial import KDTree

from stdyer._utils import Array, subsample

_GHOST = -2
_N_AROUND = 8


def typical_spacing(tree: KDTree) -> float:
    """The usual distance to the sixth neighbour: one step on a hexagonal grid, and more among scattered cells."""
    probes = subsample(tree.data, 2000, np.random.default_rng(0))
    reach = tree.query(probes, [min(7, tree.n)])[0]
    return float(np.median(reach) or reach.max() or np.ptp(tree.data, axis=0).max() or 1)


def outline(points: Array, labels: Array, include_tissue_edge: bool) -> tuple[dict[int, shapely.Geometry], Array]:
    """The shape of each label that is not negative, and each point's distance to its shape's border."""
    tree = KDTree(points, balanced_tree=False)
    spacing = typical_spacing(tree)
    ghosts = _ghosts(tree, spacing)
    sites = np.vstack([points, ghosts])
    site_labels = np.concatenate([labels, np.full(len(ghosts), _GHOST)])
    # Voronoi diagrams are ill-defined where sites coincide or share a circle, as they do on grids.
    sites += np.random.default_rng(0).uniform(-1e-3, 1e-3, sites.shape) * spacing
    needed = _sites_at_borders(sites, site_labels)
    sites, site_labels = sites[needed], site_labels[needed]
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(sites), ordered=True))

    site_tree = KDTree(sites)
    shapes, distances = {}, np.full(len(points), np.nan, np.float32)
    for label in np.unique(labels[labels >= 0]):
        merged = shapely.coverage_union_all(cells[site_labels == label])
        shapes[int(label)] = shapely.make_valid(merged, method="structure", keep_collapsed=False)
        border = shapely.get_coordinates(shapely.segmentize(shapes[int(label)].boundary, spacing / 4))
        if not include_tissue_edge:
            reach, near = site_tree.query(border, 4)
            border = border[~((site_labels[near] == _GHOST) & (reach < 1.02 * reach[:, :1])).any(axis=1)]
        if len(border):
            rows = np.flatnonzero(labels == label)
            distances[rows] = KDTree(border, leafsize=64).query(points[rows], eps=0.01, workers=-1)[0]
    return shapes, distances


def _ghosts(tree: KDTree, spacing: float) -> Array:
    """Points on a grid that surround the tissue and line its holes."""
    step = 0.7 * spacing
    origin = tree.mins - 6 * step
    height = int((tree.maxes[1] - origin[1]) / step) + 7
    seen = frontier = np.unique(((tree.data - origin) / step).astype(np.int64) @ [height, 1])
    grown = []
    for _ in range(4):
        frontier = np.setdiff1d(frontier[:, None] + [1, -1, height, -height], seen)
        seen = np.concatenate([seen, frontier])
        grown.append(frontier)
    centres = origin + (np.column_stack(np.divmod(np.concatenate(grown), height)) + 0.5) * step
    return centres[tree.query(centres, workers=-1)[0] > 1.15 * spacing]


def _sites_at_borders(sites: Array, labels: Array) -> Array:
    """Which sites decide the outlines. Each of the others is nearest to one of these with its own label."""
    around = KDTree(sites, balanced_tree=False).query(sites, _N_AROUND + 1, workers=-1)[1]
    differs = labels[around] != labels[:, None]
    needed = differs.any(axis=1) | (labels == _GHOST)
    needed[around[needed]] = True
    while True:
        others = np.flatnonzero(~needed)
        nearest = KDTree(sites[needed], leafsize=64).query(sites[others], workers=-1)[1]
        misplaced = others[labels[needed][nearest] != labels[others]]
        if len(misplaced) == 0:
            return needed
        needed[misplaced] = True
