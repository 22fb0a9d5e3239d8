"""Labelling new sections with a fitted model."""

import os
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from stdyer import _state
from stdyer._colors import further_colors
from stdyer._docs import shared
from stdyer._input import (
    Data,
    Source,
    SpatialKey,
    copy_data,
    get_table,
    read_tissue,
)
from stdyer._log import logger
from stdyer._pipeline import Pipeline
from stdyer._results import category_colors, check_target, written_colors
from stdyer._utils import Array
from stdyer.model import DomainModel
from stdyer.train._runner import Runner

from ._annotation import is_annotation, learn_annotation
from ._fitted import Fitted
from ._record import guide_colors, new_record, write_prediction
from ._restriction import Rest, read_restriction


@shared
def transfer_domains(
    query: Data,
    reference: Data | DomainModel | str | os.PathLike[str],
    *,
    key: str = "domain",
    layer: str | None = None,
    use_rep: str | None = None,
    spatial_key: SpatialKey = "spatial",
    library_key: str | Literal[False] | None = None,
    batch_key: str | Literal[False] | None = None,
    connectivity_key: str | None = None,
    stack: bool = False,
    table_key: str | None = None,
    reference_table_key: str | None = None,
    key_added: str | None = None,
    accelerator: str = "auto",
    copy: bool = False,
) -> Data | None:
    """Label new sections with the domains of an earlier fit, without training, or with a reference's annotation.

    Genes are matched by name, and at least half of the model's must be present. Each new batch is corrected as
    the fitted ones were. Tissue that is unlike every reference domain gets a low confidence.

    Parameters
    ----------
    query
        The data to label.
    reference
        Data on which :func:`spatial_domains` was run, a trained model, or the folder of a saved one. Or data that has
        only an annotation, which is then learnt first; those of the keys below that it has apply to it too.
    key
        The name of the reference's result, or the column with its annotation.
    {layer}
    use_rep
        As in :func:`spatial_domains`; by default that of the reference, in whose space it must be.
    {spatial_key}
    {library_key}
    {batch_key}
    {graph_keys}
    {table_key}
    reference_table_key
        The table of a reference that is a SpatialData with several.
    key_added
        The name of the result. By default `key`.
    {accelerator}
    copy
        Return a changed copy, and leave `query` as it is.

    Returns
    -------
    The copy if `copy`, else `None`. It writes the fields of :func:`spatial_domains`, with the reference's current
    domain names and colours. The probabilities have a column for each name, in category order.

    Examples
    --------
    >>> import stdyer as st
    >>> both = st.datasets.simulate(600, 3, n_sections=2)
    >>> reference, query = both[:600].copy(), both[600:].copy()
    >>> st.tl.spatial_domains(reference, 3)
    >>> st.tl.transfer_domains(query, reference)
    >>> query.obs["domain"].nunique()
    3
    """
    key_added = key_added or key
    source = Source(layer, use_rep, spatial_key, library_key, batch_key, connectivity_key, bool(stack))
    table = get_table(query, table_key)
    check_target(table, key_added, [use_rep, spatial_key, library_key, batch_key])
    params: dict[str, Any] = {"transferred": True}
    tissue = None
    if isinstance(reference, DomainModel | str | os.PathLike):
        if isinstance(reference, DomainModel):
            pipeline = reference.pipeline
        else:
            pipeline = _state.decode(_state.read_arrays(reference), Runner(accelerator, 1).device)
        columns, restriction = pipeline.tree.domains[: len(pipeline.outputs)], None
        names, colors = pipeline.names.tolist(), pipeline.colors.tolist()
    elif is_annotation(labelled := get_table(reference, reference_table_key), key):
        tissue = read_tissue(query, source, table_key)
        pipeline = learn_annotation(reference, reference_table_key, key, tissue, Runner(accelerator, 1))
        columns, restriction, params["labels_key"] = pipeline.tree.domains[: len(pipeline.outputs)], None, key
        names, colors = pipeline.names.tolist(), guide_colors(labelled, key, pipeline)
    else:
        fitted = Fitted.read(labelled, key)
        pipeline, restriction = fitted.pipeline(accelerator), fitted.restriction
        _check_reference(fitted, pipeline, reference, key, reference_table_key)
        columns, names, colors = _name_nodes(fitted, category_colors(labelled, key))
        params |= {"labels_key": fitted.record["params"]["labels_key"]} if fitted.is_guided else {}

    source = replace(source, use_rep=use_rep or pipeline.source.use_rep)
    check_target(table, key_added, [source.use_rep])
    tissue = tissue or read_tissue(query, source, table_key)
    rest = None
    if restriction is not None:
        if restriction["key"] not in table.obs.columns:
            raise KeyError(
                f"The reference was fitted inside some domains of `obs[{restriction['key']!r}]`. Transfer those first."
            )
        params["restrict_to"], inside = read_restriction(table, (restriction["key"], list(restriction["labels"])))
        tissue, rest = tissue.select(inside), Rest.of(table, restriction["key"], inside)
    graph, features = pipeline.transform(tissue)
    prediction = pipeline.predict(graph, features)
    if len(columns) == len(pipeline.outputs):
        prediction = prediction.merged(columns[np.argsort(prediction.columns)])
    else:
        prediction = prediction.cut(pipeline.tree, len(columns), columns)
    record = new_record(pipeline, features, prediction, names, colors, **params)
    result = copy_data(query, table_key) if copy else query
    prediction = prediction.of_rows(features.tissue)
    write_prediction(get_table(result, table_key), key_added, prediction, tissue.rows, record, rest)
    logger.info(f"added obs[{key_added!r}]; the median confidence is {np.median(prediction.confidence):.2f}")
    return result if copy else None


def _check_reference(fitted: Fitted, pipeline: Pipeline, reference: Data, key: str, table_key: str | None) -> None:
    """Refuse labels that the model would not give."""
    fitted.names.check_follow_model(key)
    if len(fitted.inside) > fitted.record["params"].get("n_obs", np.inf):
        # Units were joined to the fitted ones, and may have brought labels of their own.
        graph, features = pipeline.transform(fitted.tissue(reference, table_key))
        prediction, tissue = pipeline.predict(graph, features), features.tissue
        nodes = np.argsort(prediction.columns)[prediction.labels]
        fitted.check_one_fit(key, tissue.rows, tissue.of_rows(nodes), tissue.of_rows(tissue.batches))


def _name_nodes(fitted: Fitted, colors: list[str]) -> tuple[Array, list[str], list[str]]:
    """The column of each node of the reference's cut, and the columns' names and colours."""
    codes = fitted.codes
    used = np.unique(codes[codes >= 0])
    columns, names, colors = (
        np.searchsorted(used, codes),
        [fitted.names.categories[c] for c in used],
        [colors[c] for c in used],
    )
    # Domains whose units were dropped from the reference can still turn up in a query.
    for node in np.flatnonzero(codes < 0)[np.argsort(fitted.columns[codes < 0])]:
        name = f"{fitted.prefix}{fitted.columns[node]}"
        columns[node] = len(names)
        while name in names:
            name += " (dropped)"
        names.append(name)
        color = written_colors(fitted.record)[fitted.columns[node]]
        colors.append(next(further_colors(colors)) if color in colors else color)
    return columns, names, colors
