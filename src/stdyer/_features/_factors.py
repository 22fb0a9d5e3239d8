"""Spatial factors: the directions in gene space in which a unit agrees best with its neighbours."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from stdyer._input import Matrix
from stdyer._utils import Array

from ._genes import GeneReader
from ._sample import Sample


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
    chance
        The agreement that the best factor would reach in tissue with no spatial structure.
    """

    weights: Array
    patterns: Array
    agreement: Array
    scale: Array
    chance: float

    @property
    def is_spatial(self) -> bool:
        """Whether neighbours agree clearly more than by chance."""
        return bool(self.agreement[0] > 1.6 * self.chance)

    def weights_for(self, reader: GeneReader) -> Array:
        """The weights, with the genes that are present making up for the missing ones."""
        present = (reader.columns >= 0)[:, None]
        if present.all():
            return self.weights
        kept = self.weights * present / self.scale
        retained = (self.patterns * self.scale).T @ kept
        return (kept @ np.linalg.pinv(retained, rcond=reader.config.min_retained) * self.scale).astype(np.float32)


def project(matrix: Matrix, reader: GeneReader, weights: Array) -> tuple[Array, Array]:
    """The z-scores of every unit times `weights`, and which units have no counts."""
    weights = weights.astype(np.float64)
    origin = reader.centre @ weights
    factors = np.empty((matrix.shape[0], weights.shape[1]), np.float32)
    empty = np.zeros(matrix.shape[0], bool)

    def visit(rows: slice, chunk: sp.csr_array) -> None:
        values = reader(chunk, rows)
        factors[rows] = values @ weights - origin
        empty[rows] = reader.kinds.main.is_expression & (np.diff(values.indptr) == 0)

    matrix.map_chunks(visit)
    return factors, empty


def fit_projection(sample: Sample, offsets: Array, n_factors: int) -> Projection:
    """Fit on a `sample`, less each batch's `offsets`."""
    n_units, config = len(sample.batches), sample.config
    offsets = offsets + np.average(sample.means - offsets, axis=0, weights=sample.sizes)
    covariance = sample.scatter
    if sample.n_batches > 1:
        kept = ((sample.means - offsets) * np.sqrt(sample.sizes)[:, None]).astype(np.float32)
        covariance = covariance + kept.T @ kept
    components = sample.components(covariance)
    scores = sample.scores(components, offsets)

    # The unit is left out of its own neighbourhood, so that its private noise does not count as agreement.
    shared = sample.shared(scores)
    total = (scores.T @ scores).astype(np.float64)
    total += (1e-6 * np.trace(total) / len(total) + 1e-12) * np.eye(len(total))
    # scipy could solve this in one call, but its own BLAS would wait for numpy's threads to let go of the cores.
    whitening = np.linalg.inv(np.linalg.cholesky(total)).T
    agreement, directions = np.linalg.eigh(whitening.T @ shared @ whitening)
    agreement, directions = agreement[::-1][:n_factors].clip(1e-3, 1), whitening @ directions[:, ::-1][:, :n_factors]
    scale = agreement**config.agreement_power
    weights = components @ directions * np.sqrt(n_units) * scale
    # An eigenvector's sign is arbitrary; fixing it keeps results stable under rounding.
    weights *= np.where((weights**3).sum(axis=0) < 0, -1, 1)
    patterns = (covariance @ weights.astype(np.float32)).astype(np.float64)
    patterns = patterns @ np.linalg.pinv(weights.T @ patterns)
    # The edge of the spectrum of a random symmetric matrix, whose entries are means over the graph's edges.
    chance = (2 * np.sqrt(len(total)) + 1) / np.sqrt(max(1, (sample.neighbors >= 0).sum()))
    weights, patterns, agreement, scale = (
        np.ascontiguousarray(a, np.float32) for a in (weights, patterns, agreement, scale)
    )
    return Projection(weights, patterns, agreement, scale, float(chance))
