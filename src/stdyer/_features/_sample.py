"""The scaled genes of scattered neighbourhoods, on which factors and batch effects are estimated."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from stdyer._graph import Graph, positions_among, reached, window_mean
from stdyer._utils import Array, blocks, group_means, group_rows, slice_rows, subsample, thread_map

from ._batch_effects import Moments
from ._config import FeatureConfig
from ._genes import GeneReader

_MIN_PATCHES_PER_BATCH = 12
_MAX_DIFFERENCES = 10
_BLOCK_VALUES = 2**20


def sample_patches(graph: Graph, batches: Array, n_genes: int, rng: np.random.Generator) -> Array:
    """Ascending rows to fit on: all of a small input, or scattered neighbourhoods of a large one."""
    size = int(np.clip(20_000_000 // n_genes, 25_000, 50_000))
    rows = np.arange(len(batches))
    if len(rows) <= size:
        return rows
    degree = (graph.neighbors[:: len(rows) // 1000] >= 0).sum(axis=1).mean()
    n_seeds = size // (round(degree) + 1)
    groups = group_rows(batches)
    fewest = min(_MIN_PATCHES_PER_BATCH, -(-n_seeds // len(groups)))
    seeds = [subsample(own, max(fewest, n_seeds * len(own) // len(rows)), rng) for own in groups]
    return np.flatnonzero(reached(graph.windows(np.concatenate(seeds)), len(rows)))


@dataclass(frozen=True)
class Sample:
    """The `values` of some units, from which `centre` gives z-scores. `neighbors` refers to their own rows."""

    values: sp.csr_array
    centre: Array
    neighbors: Array
    batches: Array
    n_batches: int
    config: FeatureConfig

    @classmethod
    def of(cls, raw: sp.csr_array, rows: Array, reader: GeneReader, graph: Graph, batches: Array) -> "Sample":
        """From the `raw` values of `rows`. Units without counts are left out."""
        values = reader(raw, rows)
        if reader.kinds.main.is_expression and not (seen := np.diff(values.indptr) > 0).all():
            rows, values = rows[seen], values[seen]
        neighbors = positions_among(rows, len(batches))[graph.neighbors[rows]]
        return cls(values, reader.centre, neighbors, batches[rows], batches.max() + 1, reader.config)

    @cached_property
    def sizes(self) -> Array:
        """Of each batch."""
        return np.bincount(self.batches, minlength=self.n_batches)

    @cached_property
    def means(self) -> Array:
        """Each batch's mean z-scores."""
        means = group_means(self.values, self.batches, self.n_batches) - self.centre
        return np.where(self.sizes[:, None] > 0, means, 0).astype(np.float32)

    @cached_property
    def scatter(self) -> Array:
        """The sums of squares and products within batches, genes by genes."""
        n_units, n_genes = self.values.shape
        scatter = np.zeros((n_genes, n_genes), np.float32)
        # With many genes, a block must be long enough to outweigh adding up its products.
        size = int(np.clip(2 * n_genes, _BLOCK_VALUES // n_genes, 32 * _BLOCK_VALUES // n_genes))
        for rows in blocks(n_units, size):
            chunk = self._dense(rows, self.means)
            scatter += chunk.T @ chunk
        return scatter

    def _dense(self, rows: slice, offsets: Array) -> Array:
        """The z-scores of `rows`, less each batch's `offsets`."""
        chunk, centres = slice_rows(self.values, rows).toarray(), (offsets + self.centre).astype(np.float32)
        chunk -= centres if len(centres) == 1 else centres[self.batches[rows]]
        return chunk

    def components(self, scatter: Array) -> Array:
        """The leading eigenvectors of `scatter`, as many as this sample can support."""
        n_units, config = len(self.batches), self.config
        k = min(config.max_components, len(scatter), n_units - 1, max(8, n_units // config.units_per_component))
        return _leading_eigenvectors(scatter, max(k, 1))

    def scores(self, axes: Array, offsets: Array) -> Array:
        """The z-scores, less each batch's `offsets`, along `axes`."""
        axes, scores = axes.astype(np.float32), np.empty((len(self.batches), axes.shape[1]), np.float32)
        chunks = blocks(len(scores), _BLOCK_VALUES // len(axes))
        thread_map(lambda rows: np.matmul(self._dense(rows, offsets), axes, out=scores[rows]), chunks)
        return scores

    def shared(self, scores: Array) -> Array:
        """The sums of products of the units' `scores` with the mean of their neighbours', made symmetric."""
        chunks = blocks(len(scores), _BLOCK_VALUES // 4 // max(1, scores.shape[1]))
        parts = thread_map(lambda rows: scores[rows].T @ window_mean(scores, self.neighbors[rows]), chunks)
        products = np.array(parts, np.float64).sum(axis=0)
        return (products + products.T) / 2

    def patterns(self, n: int, known: Array | None = None) -> Array:
        """Up to `n` orthonormal directions, beside the `known` ones, with the most variance in space within batches."""
        axes = self.components(self.scatter)
        if known is not None:
            axes, strengths, _ = np.linalg.svd(axes - known @ (known.T @ axes), full_matrices=False)
            axes = axes[:, strengths > 0.3]
        return axes @ np.linalg.eigh(self.shared(self.scores(axes, self.means)))[1][:, ::-1][:, :n]

    def moments(self, patterns: Array, origin: Array | float) -> Moments:
        """The batches as seen along `patterns`, with their means taken from `origin`."""
        means = np.where(self.sizes[:, None] > 0, self.means - origin, 0).astype(np.float64)
        differences = np.linalg.svd(means, full_matrices=False)[2][:_MAX_DIFFERENCES].T
        scores = self.scores(np.hstack([patterns, differences]), self.means).astype(np.float64)
        linked = (self.neighbors >= 0).any(axis=1)
        shared = (scores * window_mean(scores, self.neighbors))[linked]
        spatial = np.hsplit(group_means(shared, self.batches[linked], self.n_batches), [patterns.shape[1]])
        variance = float(np.trace(self.scatter)) / self.values.shape[0] / self.values.shape[1] + 1e-12
        spread = (scores[:, : patterns.shape[1]] ** 2).mean(axis=0)
        return Moments(self.sizes, means, variance, patterns, spread, spatial[0].clip(0), differences, spatial[1])

    @property
    def holds_shares(self) -> bool:
        """Whether each unit is a cell type, or a mixture of them."""
        totals = self.values.sum(axis=1)
        is_mixture = self.values.data.min(initial=0) >= 0 and np.allclose(totals, 1, atol=1e-2)
        return bool(is_mixture or np.diff(self.values.indptr).max() <= 1)


def _leading_eigenvectors(covariance: Array, k: int) -> Array:
    """By subspace iteration. scikit-learn's alternates between numpy's and scipy's threads, and takes twice as long."""
    if len(covariance) <= 6 * k:
        return np.linalg.eigh(covariance)[1][:, -k:]
    basis = np.random.default_rng(0).standard_normal((len(covariance), 2 * k), dtype=np.float32)
    for _ in range(3):
        basis = np.linalg.qr(covariance @ (covariance @ basis))[0]
    return basis @ np.linalg.eigh(basis.T @ covariance @ basis)[1][:, -k:]
