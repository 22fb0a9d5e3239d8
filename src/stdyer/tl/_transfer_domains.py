"""Labelling new sections with a fitted model."""

import os
from typing import Literal

import numpy as np
import pandas as pd

from stdyer import _state
from stdyer._input import Data, Source, copy_data, get_table, read_tissue
from stdyer._log import logger
from stdyer._results import check_target, current_names, get_record, stored_colors
from stdyer.model import DomainModel
from stdyer.train._runner import Runner

from ._record import record_prediction


def transfer_domains(
    query: Data,
    reference: Data | DomainModel | str | os.PathLike[str],
    *,
    key: str = "domain",
    layer: str | None = None,
    use_rep: str | None = None,
    spatial_key: str = "spatial",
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
    """Label new sections with the domains of an earlier fit, without training.

    Genes are matched by name, and at least half of the model's must be present. Each new batch is shifted onto the
    reference. Tissue that is unlike every reference domain gets a low confidence.

    Parameters
    ----------
    query
        The data to label.
    reference
        Data on which :func:`spatial_domains` was run, a trained model, or the folder of a saved one.
    key
        The name of the reference's result.
    layer, spatial_key, library_key, batch_key, connectivity_key, stack, table_key
        Where the query's inputs are, as in :func:`spatial_domains`.
    use_rep
        Likewise; by default that of the reference. It must be in the same space as the reference's.
    reference_table_key
        The table of a reference that is a SpatialData with several.
    key_added
        The name of the result. By default `key`.
    accelerator
        "cpu", "cuda", or "auto" for a CUDA GPU when there is one.
    copy
        Return a changed copy, and leave `query` as it is.

    Returns
    -------
    The copy if `copy`, else `None`. It writes the fields of :func:`spatial_domains`, with the reference's current
    domain names and colours.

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
    names = colors = None
    if isinstance(reference, DomainModel):
        pipeline = reference.pipeline
    elif isinstance(reference, str | os.PathLike):
        pipeline = _state.decode(_state.read_arrays(reference), Runner(accelerator, 1).device)
    else:
        fitted = get_table(reference, reference_table_key)
        pipeline = _state.decode(get_record(fitted, key)["model"], Runner(accelerator, 1).device)
        names = _name_all(current_names(fitted, key))
        own_colors = stored_colors(fitted, key) or {}
        fallback = dict(zip(names, pipeline.colors.tolist(), strict=True))
        colors = [str(own_colors.get(name, fallback[name])) for name in names.categories]

    source = Source(
        layer=layer,
        use_rep=use_rep or pipeline.source.use_rep,
        spatial_key=spatial_key,
        library_key=library_key,
        batch_key=batch_key,
        connectivity_key=connectivity_key,
        stack=bool(stack),
    )
    check_target(get_table(query, table_key), key_added, [source.use_rep, spatial_key, library_key, batch_key])
    prediction = pipeline.predict(read_tissue(query, source, table_key))
    result = copy_data(query, table_key) if copy else query
    table = get_table(result, table_key)
    record_prediction(table, key_added, pipeline, prediction, source, names=names, colors=colors, transferred=True)
    logger.info(f"added obs[{key_added!r}]; the median confidence is {np.median(prediction.confidence):.2f}")
    return result if copy else None


def _name_all(names: pd.Categorical) -> pd.Categorical:
    """Domains whose units were dropped from the reference can still turn up in a query."""
    names = names.copy()
    for number in np.flatnonzero(names.isna()):
        name = f"{number} (dropped)" if str(number) in names.categories else str(number)
        names = names.add_categories([name])
        names[number] = name
    return names
