"""Spatial factors: the directions in gene space in which a unit agrees best with its neighbours."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from stdyer._graph import window_mean, with_self
from stdyer._input import Matrix
from stdyer._utils import Array, blocks, group_means, subsample

from ._config import FeatureConfig
from ._genes import GeneReader


@dataclass(frozen=True)
class Projection:
    """A linear map from z-scores to factors.

    Attributes
    ----------
    weights
        Genes by factors.
    patterns
        Genes by factors: the expression that goes with each factor, so `patterns.T @ weights` is the identity.
    agreement
        Each factor's correlation between neighbours, in descending order.
    scale
        Its standard deviation, which grows with the agreement.
    """

    weights: Array
    patterns: Array
    agreement: Array
    scale: Array

    def weights_for(self, reader: GeneReader) -> Array:
        """The weights, with the genes that are present making up for the missing ones."""
        present = (reader.columns >= 0)[:, None]
        if present.all():
            return self.weights
        kept = self.weights * present / self.scale
        retained = (self.patterns * self.scale).T @ kept
        return (kept @ np.linalg.pinv(retained, rcond=reader.config.min_retained) * self.scale).astype(np.float32)

    def apply(self, matrix: Matrix, reader: GeneReader) -> tuple[Array, Array]:
        """The factors of every unit, and which units have no counts."""
        weights = self.weights_for(reader).astype(np.float64)
        origin = reader.centre @ weights
        factors = np.empty((matrix.shape[0], weights.shape[1]), np.float32)
        empty = np.zeros(matrix.shape[0], bool)

        def project(rows: slice, chunk: sp.csr_array) -> None:
            values = reader(chunk)
            factors[rows] = values @ weights - origin
            empty[rows] = reader.kind.is_expression & (np.diff(values.indptr) == 0)

        matrix.map_chunks(project)
        return factors, empty


def sample_patches(neighbors: Array, n_genes: int, rng: np.random.Generator) -> Array:
    """Ascending rows to fit on: all of a small input, or scattered neighbourhoods of a large one."""
    size = int(np.clip(20_000_000 // n_genes, 25_000, 50_000))
    rows = np.arange(len(neighbors))
    if len(rows) <= size:
        return rows
    degree = (neighbors[:: len(rows) // 1000] >= 0).sum(axis=1).mean()
    seeds = subsample(rows, size // (round(degree) + 1), rng)
    patches = np.unique(with_self(seeds, neighbors[seeds]))
    return patches[patches >= 0]


def fit_projection(
    values: sp.csr_array, neighbors: Array, batches: Array, n_factors: int, config: FeatureConfig
) -> Projection:
    """Fit on scaled `values`, whose rows `neighbors` refers to. Differences between batches are left out."""
    n_units, n_genes = values.shape
    batch_means = group_means(values, batches, batches.max() + 1).astype(np.float32)

    def centred(rows: slice) -> Array:
        return values[rows].toarray() - batch_means[batches[rows]]

    chunks = blocks(n_units, 2**23 // n_genes + 1)
    covariance = np.zeros((n_genes, n_genes), np.float32)
    for chunk in map(centred, chunks):
        covariance += chunk.T @ chunk
    n_components = min(config.max_components, n_genes, n_units - 1, max(8, n_units // config.units_per_component))
    components = _leading_eigenvectors(covariance, n_components)
    scores = np.concatenate([centred(rows) @ components for rows in chunks]).astype(np.float64)

    # The unit is left out of its own neighbourhood, so that its private noise does not count as agreement.
    shared = scores.T @ window_mean(scores, neighbors)
    total = scores.T @ scores
    total += (1e-6 * np.trace(total) / len(total) + 1e-12) * np.eye(len(total))
    agreement, directions = scipy.linalg.eigh((shared + shared.T) / 2, total)
    agreement, directions = agreement[::-1][:n_factors].clip(1e-3, 1), directions[:, ::-1][:, :n_factors]
    scale = agreement**config.agreement_power
    weights = components @ directions * np.sqrt(n_units) * scale
    # An eigenvector's sign is arbitrary; fixing it keeps results stable under rounding.
    weights *= np.where((weights**3).sum(axis=0) < 0, -1, 1)
    patterns = (covariance @ weights.astype(np.float32)).astype(np.float64)
    patterns = patterns @ np.linalg.pinv(weights.T @ patterns)
    return Projection(*(np.ascontiguousarray(part, np.float32) for part in (weights, patterns, agreement, scale)))


def _leading_eigenvectors(covariance: Array, k: int) -> Array:
    """By subspace iteration. scikit-learn's alternates between numpy's and scipy's threads, and takes twice as long."""
    if len(covariance) <= 6 * k:
        return np.linalg.eigh(covariance)[1][:, -k:]
    basis = np.random.default_rng(0).standard_normal((len(covariance), 2 * k), dtype=np.float32)
    for _ in range(3):
        basis = np.linalg.qr(covariance @ (covariance @ basis))[0]
    return basis @ np.linalg.eigh(basis.T @ covariance @ basis)[1][:, -k:]
