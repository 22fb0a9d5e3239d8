"""The graph and the batch-corrected features: fitted once, then applied to any tissue."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from stdyer._features import (
    FactorInputs,
    GeneInputs,
    GeneReader,
    GeneSpace,
    Inputs,
    Projection,
    find_landmarks,
    find_offsets,
    find_reference,
    fit_genes,
    fit_projection,
    offset_trust,
    recognise,
    sample_patches,
)
from stdyer._graph import Space, choose_n_neighbors, positions_among, user_table, window_mean, with_self
from stdyer._input import Tissue
from stdyer._settings import Settings
from stdyer._utils import Array, blocks, check_memory, group_rows, subsample

_MAX_CHOSEN_NEIGHBORS = 18
_UNITS_PER_BATCH = 4000


@dataclass(frozen=True)
class Preparation:
    """What was learnt before the network, and is applied to any data.

    `batch_means` identifies the fitted batches, whose `batch_offsets` are known. Others are registered to `landmarks`.
    """

    genes: GeneSpace
    projection: Projection
    n_neighbors: int
    landmarks: Array
    batch_means: Array
    batch_offsets: Array


@dataclass(frozen=True)
class Prepared:
    """A tissue's graph and features. `is_fitted` says that it is the one the model was fitted on.

    `trust` says, from 0 to 1, how well each batch's offset is pinned down.
    """

    tissue: Tissue
    preparation: Preparation
    reader: GeneReader
    table: Array
    factors: Array
    empty: Array
    offsets: Array
    trust: Array
    is_fitted: bool

    def profiles(self, units: Array) -> Array:
        """The mean factors in the windows of `units`."""
        return window_mean(self.factors, with_self(units, self.table[units]))

    def gene_inputs(self, rows: Array | None = None) -> GeneInputs:
        """The genes of all units, or of the ascending `rows`."""
        matrix = self.tissue.matrix
        if rows is None:
            values = sp.vstack(matrix.map_chunks(lambda _, chunk: self.reader(chunk)), format="csr")
        else:
            values = self.reader(matrix.survey(rows).rows)
        chosen = slice(None) if rows is None else rows
        batches, factors = self.tissue.batches[chosen], self.factors[chosen]
        patterns = self.preparation.projection.patterns
        return GeneInputs.corrected(values, self.reader.centre, batches, factors, patterns, bool(self.offsets.any()))

    def inputs(self, settings: Settings) -> Inputs:
        """What the network reads."""
        return self.gene_inputs() if settings.reads_genes else FactorInputs(self.factors)


def fit_preparation(
    tissue: Tissue, settings: Settings, rng: np.random.Generator
) -> tuple[Prepared, Array, Space | None]:
    """Build the graph, fit the features and choose the scale.

    Also returns the units to train on, and the spatial index unless the graph is the user's.
    """
    space, table = _build_graph(tissue, settings)
    matrix = tissue.matrix
    rows = sample_patches(table, min(matrix.shape[1], settings.n_genes), rng)
    survey = matrix.survey(rows)
    kind = recognise(matrix, survey)
    genes = fit_genes(matrix, survey.rows, kind, settings.n_genes)
    reader = genes.reader(matrix, kind)
    values = reader(survey.rows)
    del survey
    if settings.reads_genes:
        check_memory(16 * values.nnz / len(rows) * tissue.n_units, "Holding the genes of all units")
    if kind.is_expression:
        seen = np.diff(values.indptr) > 0
        rows, values = rows[seen], values[seen]
    neighbors = positions_among(rows, len(table))[table[rows]]
    projection = fit_projection(values, neighbors, tissue.batches[rows], settings.n_factors)
    del values

    factors, empty = projection.apply(matrix, reader)
    _drop_edges_to(empty, table)
    means, profiles = _describe_batches(tissue, factors, table, empty)
    if len(profiles) > 1:
        landmarks = find_reference(profiles)
        offsets = find_offsets(profiles, landmarks)
    else:
        landmarks, offsets = find_landmarks(profiles[0]), np.zeros_like(means)
    _shift(factors, offsets, tissue.batches, empty)

    units = subsample(np.flatnonzero(~empty), settings.max_training_units, rng)
    if space is not None and settings.n_neighbors is None and settings.radius is None:
        weighted = factors * projection.agreement**0.25
        table = np.ascontiguousarray(table[:, : choose_n_neighbors(weighted, units, table[units])])
    preparation = Preparation(genes, projection, table.shape[1], landmarks, means, offsets)
    trust = np.ones(len(means))
    return Prepared(tissue, preparation, reader, table, factors, empty, offsets, trust, is_fitted=True), units, space


def apply_preparation(tissue: Tissue, preparation: Preparation, settings: Settings) -> Prepared:
    """Prepare any tissue as the fitted one was."""
    matrix = tissue.matrix
    survey = matrix.survey(subsample(np.arange(tissue.n_units), 5000, np.random.default_rng(0)))
    reader = preparation.genes.reader(matrix, recognise(matrix, survey))
    space, table = _build_graph(tissue, settings)
    if space is not None and settings.radius is None:
        table = np.ascontiguousarray(table[:, : preparation.n_neighbors])
    factors, empty = preparation.projection.apply(matrix, reader)
    _drop_edges_to(empty, table)

    means, profiles = _describe_batches(tissue, factors, table, empty)
    same = np.abs(means[:, None] - preparation.batch_means).max(axis=2) < 1e-6
    known = same.any(axis=1)
    offsets = preparation.batch_offsets[same.argmax(axis=1)] * known[:, None]
    trust = np.ones(len(means))
    if tissue.source.batch_key is not False and not known.all():
        unknown = [profiles[batch] for batch in np.flatnonzero(~known)]
        offsets[~known] = find_offsets(unknown, preparation.landmarks)
        trust[~known] = [offset_trust(own, preparation.landmarks) for own in unknown]
    _shift(factors, offsets, tissue.batches, empty)
    is_fitted = bool(known.all() and same.any(axis=0).all())
    return Prepared(tissue, preparation, reader, table, factors, empty, offsets, trust, is_fitted)


def _build_graph(tissue: Tissue, settings: Settings) -> tuple[Space | None, Array]:
    source = tissue.source
    if tissue.user_graph is not None:
        return None, user_table(tissue.user_graph, tissue.layout, str(source.connectivity_key))
    width = settings.n_neighbors or _MAX_CHOSEN_NEIGHBORS
    space = Space(tissue.layout, width, radius=settings.radius, stack=source.stack)
    return space, space.table()


def _drop_edges_to(empty: Array, table: Array) -> None:
    """A unit without counts says nothing about its neighbours."""
    if empty.any():
        for rows in blocks(len(table), 2**18):
            table[rows][empty[table[rows]]] = -1


def _describe_batches(tissue: Tissue, factors: Array, table: Array, empty: Array) -> tuple[Array, list[Array]]:
    """Each batch's mean, and a sample of its neighbourhood profiles."""

    def describe(rows: Array) -> tuple[Array, Array]:
        units = subsample(rows[~empty[rows]], _UNITS_PER_BATCH, np.random.default_rng(0))
        neighbors = np.where(tissue.batches[table[units]] == tissue.batches[units, None], table[units], -1)
        mean = factors[units].sum(axis=0, dtype=np.float64) / max(1, len(units))
        return mean.astype(np.float32), window_mean(factors, with_self(units, neighbors))

    means, profiles = zip(*map(describe, group_rows(tissue.batches)), strict=True)
    return np.stack(means), list(profiles)


def _shift(factors: Array, offsets: Array, batches: Array, empty: Array) -> None:
    if offsets.any():
        for rows in blocks(len(factors), 2**18):
            factors[rows] -= offsets[batches[rows]]
    factors[empty] = 0
