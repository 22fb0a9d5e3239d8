"""Which units form one piece of tissue, judged by where they lie and what they express."""

import re
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from sklearn.decomposition import PCA

from stdyer._utils import Array, group_means, group_rows, kd_tree, subsample

from ._containers import NO_LABEL, get_column
from ._matrix import Matrix

# Only where neither geometry nor expression can tell does a column's name count.
_SAMPLE_LIKE = re.compile(
    r"((tissue|brain)[ ._-]?)?"
    r"(section|sample|library|batch|slice|slide|donor|patient|subject|specimen|replicate|dataset|orig\.ident)s?"
    r"([ ._-]?(id|name|key|label|index|no|num|number))?",
    re.IGNORECASE,
)
_N_AROUND = 12
_MAX_PROBES = 12_000
_TILE_UNITS = 2000
_MIN_GROUP_SIZE = 20
# A kind of cell lies further than this from the other cells, as a share of the variance of expression.
_MAX_SAMPLE_EFFECT = 1.0


def join_adjoining(coords: Array, regions: Array, systems: list[str | None]) -> Array:
    """A section for each region. Regions that touch without overlapping, in one coordinate system, share theirs."""
    members = group_rows(regions, len(systems))
    present = [region for region, rows in enumerate(members) if len(rows) > _N_AROUND]
    if len(present) < 2:
        return np.arange(len(systems))
    reach = 1.5 * np.median([_spacing(coords[members[region]]) for region in present[:: len(present) // 10 + 1]])
    low, high = (np.array([extreme(coords[members[r]], axis=0) for r in present]) for extreme in (np.min, np.max))
    touching, overlapping = sp.lil_array((len(systems),) * 2, dtype=bool), set()
    for first, region in enumerate(present):
        if systems[region] in overlapping:
            continue
        common = np.minimum(high[first], high) - np.maximum(low[first], low)
        for second in np.flatnonzero((common >= -reach).all(axis=1)[:first]):
            other = present[second]
            if systems[other] != systems[region]:
                continue
            # The strip in which the two boxes meet.
            start, end = np.maximum(low[first], low[second]) - reach, np.minimum(high[first], high[second]) + reach
            own, theirs = (coords[members[r]] for r in (region, other))
            smaller = min((high[box] - low[box])[:2].prod() for box in (first, second))
            if common[second, :2].clip(0).prod() > 0.3 * smaller:
                overlapping.add(systems[region])  # Each section has its own frame, whatever the system is called.
                break
            own, theirs = (points[((points >= start) & (points <= end)).all(axis=1)] for points in (own, theirs))
            touching[region, other] = (KDTree(own).query(theirs)[0] <= reach).sum() >= 3
    shared = np.array([system not in overlapping for system in systems])
    return connected_components(touching.tocsr().multiply(shared[:, None]) > 0, directed=False)[1]


def _spacing(points: Array) -> float:
    probes = subsample(points, 500, np.random.default_rng(0))
    return float(np.median(kd_tree(points).query(probes, [7])[0]))


class Probe:
    """Whole patches of the tissue, seen from above, on which any grouping of the units can be judged.

    `rows` are the units' rows in `table`. `matrix` gives the expression; without it, only geometry and names count.
    """

    def __init__(self, table: AnnData, rows: Array, coords: Array, sections: Array, matrix: Matrix | None) -> None:
        self._table, self._rows, self._matrix = table, rows, matrix
        self._coords, self._sections = coords, sections

    def find_stacked(self) -> list[str]:
        """The columns of `obs` whose groups are separate sections that lie on top of each other."""
        found = [name for name, groups in self._groupings.items() if self._is_stacked(name, groups)]
        # The column whose groups collide least within themselves parts the sections best.
        return sorted(found, key=lambda name: self._own_collisions(self._groupings[name]))

    def find_planes(self) -> str | None:
        """The column that tells flat sections apart, if z only numbers them and x and y do not line up."""
        if self._coords.shape[1] < 3 or self._matrix is None:
            return None
        planes = self._codes(pd.Series(self._coords[self._units, 2]))
        if planes is None or not self._overlap(planes) or not self._unrelated(planes, keep_means=True):
            return None
        same = [name for name, groups in self._groupings.items() if np.array_equal(groups, planes)]
        if not same:
            raise ValueError(
                f"The third coordinate has only {planes.max() + 1} values, and the expression of these planes does not "
                "line up, so they look like separate sections. Put them in a column and pass it as `library_key`, or "
                "pass `library_key=False` if this is one volume."
            )
        return same[0]

    @cached_property
    def _units(self) -> Array:
        coords, n_units = self._coords[:, :2], len(self._coords)
        if n_units <= _MAX_PROBES:
            return np.arange(n_units)
        n_cuts = int(np.sqrt(n_units / _TILE_UNITS))
        tiles = self._sections.astype(np.int64)
        for axis in coords.T:
            cuts = np.quantile(axis[:: n_units // _MAX_PROBES], np.arange(1, n_cuts) / n_cuts)
            tiles = tiles * n_cuts + np.searchsorted(cuts, axis)
        sizes = np.bincount(tiles)
        order = np.random.default_rng(0).permutation(len(sizes))
        return np.flatnonzero(np.isin(tiles, order[np.cumsum(sizes[order]) - sizes[order] < _MAX_PROBES]))

    @cached_property
    def _groupings(self) -> dict[str, Array]:
        """Each column that could name sections, as codes in their order of appearance."""
        names = [name for name in self._table.obs.columns if not str(name).startswith("_scvi")]
        columns = {name: get_column(self._table, name, "obs").iloc[self._rows[self._units]] for name in names}
        groupings = {name: codes for name, column in columns.items() if (codes := self._codes(column)) is not None}
        # Labels that were drawn on some units lie among those without, which makes neither a section.
        drawn = {name for name in groupings if NO_LABEL & {str(v).strip().lower() for v in columns[name].unique()}}
        return {name: codes for name, codes in groupings.items() if name not in drawn or self._is_section(name, codes)}

    def _is_section(self, name: str, groups: Array) -> bool:
        """Whether the name says so, or the units of different groups collide, as those of one section cannot."""
        return bool(_SAMPLE_LIKE.fullmatch(str(name))) or self._own_collisions(groups) < 0.25

    @staticmethod
    def _codes(column: pd.Series) -> Array | None:
        codes = pd.factorize(column.astype(str) if column.dtype == object else column, use_na_sentinel=False)[0]
        return codes if 0 < codes.max() < len(codes) / _MIN_GROUP_SIZE else None

    @cached_property
    def _points(self) -> Array:
        """Sections are set far apart, so that none is another's neighbour."""
        flat = self._coords[self._units, :2]
        return np.column_stack([flat, self._sections[self._units] * 10 * np.ptp(flat)])

    @cached_property
    def _around(self) -> tuple[Array, Array]:
        """The distances to each unit's nearest, and those units."""
        jitter = np.random.default_rng(0).random(self._points.shape) * 1e-9 * np.ptp(self._points[:, :2])
        k = min(_N_AROUND + 1, len(jitter))
        distances, near = kd_tree(self._points + jitter).query(self._points + jitter, k)
        return distances[:, 1:], near[:, 1:]

    def _is_stacked(self, name: str, groups: Array) -> bool:
        if self._coords.shape[1] == 3:
            heights = pd.Series(self._coords[self._units, 2]).groupby(groups)
            # Groups that keep to their own heights are a deliberate 3D frame.
            if heights.mean().var() > heights.var().mean():
                return False
        if not self._overlap(groups):
            return False
        if self._is_section(name, groups):
            return True
        if self._keep_apart or self._matrix is None or self._separation(groups) > _MAX_SAMPLE_EFFECT:
            return False
        if self._unrelated(groups, keep_means=False):
            return True
        # Sections are joined one after the other. So are sorted kinds of cell, but those gather in space.
        return np.count_nonzero(np.diff(groups)) == groups.max() and not self._gather(groups)

    def _overlap(self, groups: Array) -> bool:
        """Whether many units have another group all around them. Along a shared border, it lies to one side."""
        distances, near = self._around
        foreign = groups[near] != groups[:, None]
        directions = (self._points[near] - self._points[:, None]) / distances[..., None].clip(1e-300)
        pull = np.linalg.norm((directions * foreign[..., None]).sum(axis=1), axis=1)
        n_foreign = foreign.sum(axis=1)
        surrounded = (n_foreign >= 4) & (pull < 0.3 * n_foreign)
        return bool(surrounded.sum() > max(5, 0.15 * (n_foreign >= 4).sum()))

    def _gather(self, groups: Array) -> bool:
        """Whether some group is commoner around its own units than in the tissue as a whole."""
        near = (groups[self._around[1]] == groups[:, None]).mean(axis=1)
        return bool(((np.bincount(groups, near) / np.bincount(groups)) - np.bincount(groups) / len(groups)).max() > 0.1)

    @cached_property
    def _close(self) -> Array:
        """Which of the nearest lie much closer than units usually do. At random, a quarter of the units have one."""
        distances = self._around[0]
        return distances <= 0.15 * np.median(distances[:, -1]) + 1e-8 * np.ptp(self._points[:, :2])

    @property
    def _keep_apart(self) -> bool:
        """Cells and spots of one section cannot overlap, so a tissue without collisions has one layer."""
        return bool(self._close.any(axis=1).mean() < 0.08)

    def _own_collisions(self, groups: Array) -> float:
        """How often units collide with their own group, as a share of what chance would give; 1 if that is unclear."""
        distances, near = self._around
        # Two grids that are laid on each other may never come close, but they are no longer one grid.
        off_grid = (distances < 0.75 * np.median(distances[:, 3])) & (np.arange(distances.shape[1]) == 0)
        # Chance is read off a thinned tissue, where no two units are in each other's way.
        size = max(100, len(groups) // (2 * groups.max() + 2))
        thinned = subsample(np.arange(len(groups)), size, np.random.default_rng(0))
        wider = thinned[KDTree(self._points[thinned]).query(self._points, range(2, 8))[1]]
        chance, own = (groups[wider] == groups[:, None]).mean(axis=1), groups[near] == groups[:, None]
        counts = [((own & close).sum(), close.sum(axis=1) @ chance) for close in (self._close, off_grid)]
        return min((observed / expected for observed, expected in counts if expected > 30), default=1)

    @cached_property
    def _components(self) -> Array:
        """A rough summary of expression, which need not know what kind of values it is."""
        assert self._matrix is not None
        values = self._matrix.rows(self._rows[self._units])
        values = values[:, np.argsort(-np.bincount(values.indices, minlength=values.shape[1]), kind="stable")[:500]]
        dense = np.nan_to_num(values.toarray(), posinf=0, neginf=0)
        if dense.min() >= 0:
            dense = np.sqrt(dense / dense.sum(axis=1, keepdims=True).clip(1e-12))
        dense = (dense - dense.mean(axis=0)) / (dense.std(axis=0) + 1e-6)
        with np.errstate(invalid="ignore", divide="ignore"):
            return PCA(min(8, *dense.shape), random_state=0).fit_transform(dense)

    def _separation(self, groups: Array) -> float:
        """The squared distance of the most distinct group from the others, over the total variance."""
        values, shares = self._components, np.bincount(groups) / len(groups)
        distances = (group_means(values, groups, len(shares)) ** 2).sum(axis=1) / (1 - shares) ** 2
        return float(distances[shares * len(groups) >= _MIN_GROUP_SIZE].max() / (values.var(axis=0).sum() + 1e-12))

    def _unrelated(self, groups: Array, keep_means: bool) -> bool:
        """Whether units resemble their neighbours in their own group, and far less those in the others."""
        values = self._components
        if not keep_means:
            values = values - group_means(values, groups, groups.max() + 1)[groups]
        near = self._around[1]
        likeness = np.einsum("uf,unf->un", values, values[near])
        own = groups[near] == groups[:, None]
        if own.sum() < 100:
            return False
        within, across = likeness[own], likeness[~own]
        # In a plane of a volume or a kind of cell, the neighbours in other groups keep a good part of the likeness.
        margin = 5 * likeness.std() * np.sqrt(1 / len(within) + 1 / len(across))
        return bool(across.mean() + margin < (0.7 if keep_means else 0.15) * within.mean())
