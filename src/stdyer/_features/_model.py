"""The features of a tissue, and the model that gives them."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from stdyer._graph import Graph, WideMean, wide_mean, window_mean
from stdyer._input import Tissue
from stdyer._settings import Settings
from stdyer._utils import Array, blocks, check_memory, group_means, group_rows, subsample

from ._batch_effects import BatchConfig, BatchModel, estimate_offsets
from ._config import FeatureConfig
from ._factors import Projection, fit_projection, project
from ._genes import GeneReader, GeneSpace, fit_genes
from ._inputs import FactorInputs, GeneInputs, Inputs
from ._sample import Sample, sample_patches
from ._values import recognise_groups


@dataclass(frozen=True)
class Features:
    """The corrected `factors` of a tissue's units, which of them are `empty`, and each batch's shift.

    `unseen` holds, for new tissue, each unit's place along spatial patterns that the model does not know, in standard
    deviations of a unit.
    """

    tissue: Tissue
    reader: GeneReader
    projection: Projection
    factors: Array
    empty: Array
    shifts: Array
    uncertainty: Array
    unseen: Array | None = None
    wide: WideMean | None = None

    def profiles(self, graph: Graph, units: Array) -> Array:
        """The mean factors around `units`, at the scale at which domains are told apart."""
        narrow = graph.mean(self.factors, units)
        return narrow if self.wide is None else (narrow + self.wide.around(graph, units)) / 2

    def within(self, graph: Graph, labels: Array) -> Array:
        """Every unit's profile among the units with its own label, so that no other domain blends into it."""
        inner = graph.within(labels)
        if self.wide is None:
            return inner.smooth(inner.smooth(self.factors), 6)
        wide = wide_mean(self.factors, inner.parts, self.wide.width, ~self.empty)
        return inner.smooth(wide.at(np.arange(len(labels))), 6)

    def genes(self, rows: Array | None = None) -> GeneInputs:
        """The corrected genes of all units, or of the ascending `rows`."""
        matrix = self.tissue.matrix
        if rows is None:
            values = sp.vstack(matrix.map_chunks(lambda units, chunk: self.reader(chunk, units)), format="csr")
        else:
            values = self.reader(matrix.rows(rows), rows)
        chosen = slice(None) if rows is None else rows
        batches, factors = self.tissue.batches[chosen], self.factors[chosen]
        n_batches = len(self.shifts)
        centres = np.tile(self.reader.centre, (n_batches, 1))
        if np.abs(self.shifts).max() > 1e-4:
            # Of a shifted batch's mean, only what its corrected factors explain is kept.
            explained = group_means(factors, batches, n_batches) @ self.projection.patterns.T
            centres = (group_means(values, batches, n_batches) - explained).astype(np.float32)
        return GeneInputs(values, centres, batches, self.reader.kinds.all_expression)

    def inputs(self, settings: Settings) -> Inputs:
        """What the network reads."""
        return self.genes() if settings.reads_genes else FactorInputs(self.factors, self.wide)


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
        rows = sample_patches(graph, tissue.batches, min(matrix.shape[1], settings.n_genes), rng)
        survey = matrix.survey(rows)
        kinds = recognise_groups(matrix, tissue.parts, survey, rows)
        genes = fit_genes(matrix, kinds.of_main(survey.rows, rows), kinds.main, settings.n_genes, config)
        reader = genes.reader(matrix, kinds, config)
        sample = Sample.of(survey.rows, rows, reader, graph, tissue.batches)
        del survey
        if settings.reads_genes:
            check_memory(16 * sample.values.nnz / len(rows) * tissue.n_units, "Holding the genes of all units")

        offsets, variance = np.zeros_like(sample.means), 0.0
        if sample.n_batches > 1 and _corrects(tissue, sample):
            patterns = sample.patterns(_n_patterns(sample, batch_config))
            origin = np.average(sample.means, axis=0, weights=sample.sizes)
            offsets, variance = estimate_offsets(sample.moments(patterns, origin), batch_config)
        projection = fit_projection(sample, offsets, settings.n_factors)
        del sample

        factors, empty = project(matrix, reader, projection.weights)
        graph.drop_edges_to(empty)
        means, profiles = _describe_batches(tissue, graph, factors, empty, batch_config)
        batches = BatchModel.fit(means, profiles, offsets @ projection.weights, variance, batch_config)
        _shift(factors, batches.shifts, tissue.batches, empty)
        features = Features(tissue, reader, projection, factors, empty, batches.shifts, batches.uncertainty)
        return cls(config, genes, projection, batches), features

    def transform(self, tissue: Tissue, graph: Graph) -> Features:
        """The features of any tissue. `graph` loses its edges to empty units."""
        tissue = replace(tissue, matrix=tissue.matrix.with_categories(self.genes.names))
        matrix, config = tissue.matrix, self.batches.config
        rows = sample_patches(graph, tissue.batches, len(self.genes.names), np.random.default_rng(0))
        survey = matrix.survey(rows)
        reader = self.genes.reader(matrix, recognise_groups(matrix, tissue.parts, survey, rows), self.config)
        weights = self.projection.weights_for(reader)
        factors, empty = project(matrix, reader, weights)
        graph.drop_edges_to(empty)
        means, profiles = _describe_batches(tissue, graph, factors, empty, config)

        shifts, variance, unseen = np.zeros_like(means), 0.0, None
        # Batches without reach keep the shifts of the fit whatever is estimated, so that work is saved.
        if (reach := self.batches.reach(means)).max() > 1e-4 and not empty[rows].all():
            sample = Sample.of(survey.rows, rows, reader, graph, tissue.batches)
            present = (reader.columns >= 0)[:, None]
            known = np.linalg.qr(self.projection.patterns[:, : _n_patterns(sample, config)] * present)[0]
            new = sample.patterns(min(config.n_new_patterns, (len(known) - known.shape[1]) // 3), known)
            moments = sample.moments(np.hstack([known, new]), 0)
            offsets = np.zeros_like(moments.means)
            if _corrects(tissue, sample):
                offsets, variance = estimate_offsets(moments, config)
            shifts = offsets @ weights
            # What the factors do account for is not new.
            noise = moments.spread - np.average(moments.spatial, axis=0, weights=moments.sizes)
            axes = (new - weights @ (self.projection.patterns.T @ new)) / np.sqrt(
                noise[known.shape[1] :].clip(moments.variance)
            )
            unseen = project(matrix, reader, axes)[0]
            _shift(unseen, offsets @ axes, tissue.batches, empty)
            unseen *= (reach / (reach + 0.01))[tissue.batches, None]
        uncertainty = np.zeros(len(means))
        if tissue.source.batch_key is not False:
            shifts, uncertainty = self.batches.transform(means, profiles, shifts, variance)
        _shift(factors, shifts, tissue.batches, empty)
        return Features(tissue, reader, self.projection, factors, empty, shifts, uncertainty, unseen)


def _corrects(tissue: Tissue, sample: Sample) -> bool:
    """Cell types are already the same in every sample, so a difference in them is biology, unless the user objects."""
    batch_key = tissue.source.batch_key
    return batch_key is not False and len(sample.centre) > 1 and (batch_key is not None or not sample.holds_shares)


def _n_patterns(sample: Sample, config: BatchConfig) -> int:
    """Half of the features are always left, to measure the batch effect on."""
    return min(config.n_patterns, len(sample.centre) // 2)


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
