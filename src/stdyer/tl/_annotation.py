"""Learning a reference that has only an annotation."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from stdyer._graph import unit_spacing
from stdyer._input import Data, Guide, Layout, Matrix, Source, Tissue, UndeclaredSectionsError, get_table, read_tissue
from stdyer._keys import Keys
from stdyer._log import logger
from stdyer._networks import StDyerNetwork
from stdyer._pipeline import Pipeline
from stdyer._results import read_guide
from stdyer._settings import StDyerSettings
from stdyer.train._runner import Runner


def is_annotation(table: AnnData, key: str) -> bool:
    """Whether `obs[key]` holds labels that no fit wrote."""
    keys = Keys(key)
    return key in table.obs.columns and keys.probabilities not in table.obsm and keys.confidence not in table.obs


def learn_annotation(reference: Data, table_key: str | None, key: str, query: Tissue, runner: Runner) -> Pipeline:
    """A guided fit of both together, which corrects the query's batches better than a model of the reference alone."""
    table = get_table(reference, table_key)
    source = _keys_that_apply(query.source, table)
    try:
        known = read_tissue(reference, source, table_key)
    except UndeclaredSectionsError as error:
        known = read_tissue(reference, replace(source, library_key=error.column), table_key)
    guide = read_guide(table, key, known.rows, "key")
    if len(guide.names) < 2:
        raise ValueError(f"The reference's `obs[{key!r}]` has only the name {guide.names[0]!r}, and two are needed.")
    logger.info(f"learning the {len(guide.names)} names in the reference's obs[{key!r}]")
    guide = Guide(guide.names, np.append(guide.codes, np.full(query.n_units, -1)))
    network, rng = StDyerNetwork(StDyerSettings()), np.random.default_rng(0)
    return Pipeline.fit(_joined(known, query), None, network, runner, rng, guide)[0]


def _keys_that_apply(source: Source, table: AnnData) -> Source:
    columns = [*table.obs.columns, False]
    places = {"layer": table.layers, "library_key": columns, "batch_key": columns}
    own: dict[str, Any] = {name: getattr(source, name) for name in places if getattr(source, name) in places[name]}
    if all(name in table.obsm or name in columns for name in np.atleast_1d(source.spatial_key)):
        own["spatial_key"] = source.spatial_key
    return Source(use_rep=source.use_rep, **own)


def _joined(first: Tissue, second: Tissue) -> Tissue:
    """Both as sections of one tissue, each in spacings of its own units."""
    n_axes = min(tissue.layout.coords.shape[1] for tissue in (first, second))
    layout = Layout(
        np.vstack([tissue.layout.coords[:, :n_axes] / unit_spacing(tissue.layout) for tissue in (first, second)]),
        np.append(first.layout.sections, second.layout.sections + len(first.layout.section_names)),
        first.layout.section_names + second.layout.section_names,
    )
    batches, names = np.append(first.batches, second.batches + len(first.batch_names)), first.batch_names
    batches, names = (0 * batches, names) if second.source.batch_key is False else (batches, names + second.batch_names)
    matrix, rows = _stacked(first.matrix, second.matrix), np.arange(len(batches))
    return Tissue(replace(second.source, stack=False), matrix, layout, batches, names, None, rows, len(rows))


def _stacked(first: Matrix, second: Matrix) -> Matrix:
    """On the features that both have, and of genes with one name the first."""
    if first.categories is not None:
        second = second.with_categories(first.categories)
    columns = [np.arange(matrix.shape[1]) for matrix in (first, second)]
    shared = None
    if first.genes is not None and second.genes is not None:
        shared, *columns = np.intersect1d(first.genes, second.genes, return_indices=True)
        if len(shared) < 2:
            raise ValueError("The reference and the query share no genes. Check that both use the same kind of name.")
    elif first.shape[1] != second.shape[1]:
        raise ValueError(f"{first.origin} has {first.shape[1]} columns in the reference, but {second.shape[1]} here.")
    parts = [
        part
        for matrix, own in zip((first, second), columns, strict=True)
        for part in matrix.map_chunks(lambda _, chunk, own=own: chunk[:, own])  # type: ignore[misc]
    ]
    stacked = Matrix(sp.vstack(parts, format="csr"), second.origin, shared, second.log_base)
    stacked.categories = first.categories
    return stacked
