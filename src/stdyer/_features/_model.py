"""The features of a tissue, and the model that gives them."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from stdyer._graph import Graph, positions_among, window_mean
from stdyer._input import Tissue
from stdyer._settings import Settings
from stdyer._utils import Array, blocks, check_memory, group_means, group_rows, subsample

from ._batch_effects import BatchConfig, BatchModel
from ._config import FeatureConfig
from ._factors import Projection, fit_projection, sample_patches
from ._genes import GeneReader, GeneSpace, fit_genes
from ._inputs import FactorInputs, GeneInputs, Inputs
from ._values import recognise


@dataclass(frozen=True)
class Features:
    """The corrected `factors` of a tissue's units, and which are `empty`; each batch's shift, and the `trust` in it."""

    tissue: Tissue
    reader: GeneReader
    projection: Projection
    factors: Array
    empty: Array
    shifts: Array
    trust: Array

    def genes(self, rows: Array | None = None) -> GeneInputs:
        """The corrected genes of all units, or of the ascending `rows`."""
        matrix = self.tissue.matrix
        if rows is None:
            values = sp.vstack(matrix.map_chunks(lambda _, chunk: self.reader(chunk)), format="csr")
        else:
            values = self.reader(matrix.survey(rows).rows)
        chosen = slice(None) if rows is None else rows
        batches, factors = self.tissue.batches[chosen], self.factors[chosen]
        n_batches = len(self.shifts)
        centres = np.tile(self.reader.centre, (n_batches, 1))
        if np.abs(self.shifts).max() > 1e-4:
            # Of a shifted batch's mean, only what its corrected factors explain is kept.
            explained = group_means(factors, batches, n_batches) @ self.projection.patterns.T
            centres = (group_means(values, batches, n_batches) - explained).astype(np.float32)
        return GeneInputs(values, centres, batches, self.reader.kind.is_expression)

    def inputs(self, settings: Settings) -> Inputs:
        """What the network reads."""
        return self.genes() if settings.reads_genes else FactorInputs(self.factors)


@dataclass(frozen=True)
class FeatureModel:
    """The genes, their map to factors, and the batch correction."""

    config: FeatureConfig
    genes: GeneSpace
    projection: Projection
    batches: BatchModel

    @classmethod
    def fit(
        cls,
        tissue: Tissue,
        graph: Graph,
        settings: Settings,
        rng: np.random.Generator,
        config: FeatureConfig,
        batch_config: BatchConfig,
    ) -> tuple["FeatureModel", Features]:
        """The model, and the features of the tissue that it was fitted on. `graph` loses its edges to empty units."""
        matrix = tissue.matrix
        rows = sample_patches(graph.neighbors, min(matrix.shape[1], settings.n_genes), rng)
        survey = matrix.survey(rows)
        kind = recognise(matrix, survey)
        genes = fit_genes(matrix, survey.rows, kind, settings.n_genes, config)
        reader = genes.reader(matrix, kind, config)
        values = reader(survey.rows)
        del survey
        if settings.reads_genes:
            check_memory(16 * values.nnz / len(rows) * tissue.n_units, "Holding the genes of all units")
        if kind.is_expression:
            seen = np.diff(values.indptr) > 0
            rows, values = rows[seen], values[seen]
        neighbors = positions_among(rows, tissue.n_units)[graph.neighbors[rows]]
        projection = fit_projection(values, neighbors, tissue.batches[rows], settings.n_factors, config)
        del values

        factors, empty = projection.apply(matrix, reader)
        graph.drop_edges_to(empty)
        batches = BatchModel.fit(*_describe_batches(tissue, graph, factors, empty, batch_config), batch_config)
        _shift(factors, batches.shifts, tissue.batches, empty)
        features = Features(tissue, reader, projection, factors, empty, batches.shifts, np.ones(len(batches.shifts)))
        return cls(config, genes, projection, batches), features

    def transform(self, tissue: Tissue, graph: Graph) -> Features:
        """The features of any tissue. `graph` loses its edges to empty units."""
        matrix = tissue.matrix
        survey = matrix.survey(subsample(np.arange(tissue.n_units), 5000, np.random.default_rng(0)))
        reader = self.genes.reader(matrix, recognise(matrix, survey), self.config)
        factors, empty = self.projection.apply(matrix, reader)
        graph.drop_edges_to(empty)
        means, profiles = _describe_batches(tissue, graph, factors, empty, self.batches.config)
        shifts, trust = np.zeros_like(means), np.ones(len(means))
        if tissue.source.batch_key is not False:
            shifts, trust = self.batches.transform(means, profiles)
        _shift(factors, shifts, tissue.batches, empty)
        return Features(tissue, reader, self.projection, factors, empty, shifts, trust)


def _describe_batches(
    tissue: Tissue, graph: Graph, factors: Array, empty: Array, config: BatchConfig
) -> tuple[Array, list[Array]]:
    """Each batch's mean, and a sample of its neighbourhood profiles."""

    def describe(rows: Array) -> tuple[Array, Array]:
        units = subsample(rows[~empty[rows]], config.units_per_batch, np.random.default_rng(0))
        windows = graph.windows(units)
        windows[tissue.batches[windows] != tissue.batches[units, None]] = -1
        mean = factors[units].sum(axis=0, dtype=np.float64) / max(1, len(units))
        return mean.astype(np.float32), window_mean(factors, windows)

    means, profiles = zip(*map(describe, group_rows(tissue.batches)), strict=True)
    return np.stack(means), list(profiles)


def _shift(factors: Array, shifts: Array, batches: Array, empty: Array) -> None:
    if shifts.any():
        for rows in blocks(len(factors)):
            factors[rows] -= shifts[batches[rows]]
    factors[empty] = 0
