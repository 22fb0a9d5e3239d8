"""From checked tissue to what a network reads: the graph, and batch-corrected features."""

from dataclasses import dataclass

import numpy as np
import psutil
import scipy.sparse as sp

from stdyer._cluster import Profiles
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
from stdyer._graph import Space, choose_n_neighbors, nearest_among, steer, user_table, window_mean, with_self
from stdyer._input import Tissue
from stdyer._train import TrainingSet
from stdyer._utils import Array, blocks, group_rows, subsample, thread_map

from ._settings import Settings

_MAX_CHOSEN_NEIGHBORS = 18
_CANDIDATES_PER_NEIGHBOR = 3
_SCALES = (2 / 3, 1, 4 / 3)
_N_LINKS = 6
_N_FINE = 4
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
    reader: GeneReader
    table: Array
    factors: Array
    empty: Array
    offsets: Array
    is_fitted: bool
    trust: Array

    def profiles(self, units: Array) -> Array:
        """The mean factors in the windows of `units`."""
        return window_mean(self.factors, with_self(units, self.table[units]))

    def gene_inputs(self, patterns: Array, rows: Array | None = None) -> GeneInputs:
        """The genes of all units, or of the ascending `rows`."""
        matrix = self.tissue.matrix
        if rows is None:
            values = sp.vstack(matrix.map_chunks(lambda _, chunk: self.reader(chunk)), format="csr")
        else:
            values = self.reader(matrix.survey(rows).rows)
        chosen = slice(None) if rows is None else rows
        batches, factors = self.tissue.batches[chosen], self.factors[chosen]
        return GeneInputs.corrected(values, self.reader.centre, batches, factors, patterns, bool(self.offsets.any()))

    def inputs(self, preparation: Preparation, settings: Settings) -> Inputs:
        """What the network reads."""
        if settings.reads_genes:
            return self.gene_inputs(preparation.projection.patterns)
        return FactorInputs(self.factors)


def fit_preparation(
    tissue: Tissue, settings: Settings, rng: np.random.Generator
) -> tuple[Preparation, Prepared, TrainingSet]:
    """Build the graph, fit the features, and choose the scale and the training units."""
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
    position = np.full(len(table) + 1, -1, np.int32)
    position[rows] = np.arange(len(rows))
    projection = fit_projection(values, position[table[rows]], tissue.batches[rows], settings.n_factors)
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
        del weighted
    candidates = table[units]
    if space is not None and settings.radius is None:
        wider = space.nearest(units, _CANDIDATES_PER_NEIGHBOR * table.shape[1])[:, table.shape[1] :]
        candidates = np.hstack([candidates, np.where(empty[wider], -1, wider)])

    preparation = Preparation(genes, projection, table.shape[1], landmarks, means, offsets)
    prepared = Prepared(tissue, reader, table, factors, empty, offsets, is_fitted=True, trust=np.ones(len(means)))
    coords = tissue.layout.coords if space is None else space.coords
    views = _profiles(prepared, projection, coords, units, candidates)
    inputs = prepared.inputs(preparation, settings)
    return preparation, prepared, TrainingSet(inputs, table, tissue.layout, units, candidates, views)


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
    return Prepared(tissue, reader, table, factors, empty, offsets, bool(known.all() and same.any(axis=0).all()), trust)


def check_memory(n_bytes: float, task: str) -> None:
    """Refuse work that cannot fit."""
    available = psutil.virtual_memory().available
    if n_bytes > available:
        raise MemoryError(
            f"{task} needs about {n_bytes / 1e9:.1f} GB, but {available / 1e9:.1f} GB are free. Fit on some of the "
            "sections and label the others with `stdyer.tl.transfer_domains`."
        )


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


def _profiles(prepared: Prepared, projection: Projection, coords: Array, units: Array, candidates: Array) -> Profiles:
    factors, table = prepared.factors, prepared.table
    k = table.shape[1]
    smooth = np.empty_like(factors)

    def average(rows: slice) -> None:
        smooth[rows] = prepared.profiles(np.arange(rows.start, rows.stop))

    thread_map(average, blocks(len(table), 2**16))
    contrast = np.concatenate(
        [((smooth[candidates[rows]] - smooth[units[rows], None]) ** 2).sum(axis=2) for rows in blocks(len(units), 2048)]
    )
    along = steer(coords, units, candidates, contrast)
    links = nearest_among(coords[units], prepared.tissue.layout.sections[units], _N_LINKS)
    centre = factors[units].mean(axis=0)
    own = factors[units] - centre
    # Sections never line up exactly, which already blurs the layers of a stack.
    size = 0.75 * k if prepared.tissue.source.stack else k
    steered = [
        window_mean(factors, with_self(units, along[:, : max(1, round(scale * size))])) - centre for scale in _SCALES
    ]
    fine = window_mean(factors, with_self(units, table[units, :_N_FINE])) - centre
    return Profiles(own / projection.scale, fine, smooth[units] - centre, steered, links, k)
