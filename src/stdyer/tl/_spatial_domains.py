"""The main job."""

import time
from numbers import Integral
from typing import Any, Literal

import numpy as np

from stdyer._docs import shared
from stdyer._input import Data, Source, SpatialKey, copy_data, get_table, read_tissue
from stdyer._keys import Keys
from stdyer._log import logger
from stdyer._networks import network_type
from stdyer._pipeline import Pipeline
from stdyer._results import check_target, read_guide
from stdyer._utils import Seed
from stdyer.train._runner import Runner

from ._record import guide_colors, new_record, write_prediction
from ._restriction import Rest, RestrictTo, read_restriction


@shared
def spatial_domains(
    data: Data,
    n_domains: int | None = None,
    *,
    labels_key: str | None = None,
    method: Literal["stdyer", "srdgn"] = "stdyer",
    layer: str | None = None,
    use_rep: str | None = None,
    spatial_key: SpatialKey = "spatial",
    library_key: str | Literal[False] | None = None,
    batch_key: str | Literal[False] | None = None,
    connectivity_key: str | None = None,
    stack: bool = False,
    restrict_to: RestrictTo | None = None,
    table_key: str | None = None,
    key_added: str = "domain",
    rng: Seed = 0,
    accelerator: str = "auto",
    devices: int | list[int] | str = "auto",
    num_nodes: int = 1,
    strategy: Literal["ddp", "ddp_spawn", "ddp_fork"] | None = None,
    progress: bool | None = None,
    copy: bool = False,
    **options: Any,
) -> Data | None:
    """Find spatial domains: regions whose units, the cells, spots or bins, share a mix of expression.

    Parameters
    ----------
    data
        An AnnData or a SpatialData. Raw counts are best; normalised, logged and scaled values are recognised.
    n_domains
        The number of domains, from 2 to 200. By default it is chosen from the data, and is 1 if there is no spatial
        structure. :func:`cut_domains` gives other numbers afterwards.
    labels_key
        A column of `obs` with your own labels for some units, and missing values elsewhere. The domains take these
        names, and labelled units keep their labels. A larger `n_domains` finds further domains freely. If it is the
        column of a result that you edited, the edits spread to units like them, and the rest stays.
    method
        "stdyer" (:class:`~stdyer.model.StDyer`) or "srdgn" (:class:`~stdyer.model.SRDGN`).
    {layer}
    {use_rep}
    {spatial_key}
    {library_key}
    {batch_key}
    {graph_keys}
    restrict_to
        A column of `obs` and some of its labels, such as `("domain", ["4"])`. Only those units are fitted, on their own
        factors, and get labels such as "4,0". The others keep theirs.
    {table_key}
    {key_added}
    {rng}
    {accelerator}
    {devices}
    {copy}
    options
        `preset="paper"`, a whole `settings=` object, or any of :class:`~stdyer.model.Settings`, such as
        `n_neighbors` or `radius`, and of :class:`~stdyer.model.StDyerSettings` or
        :class:`~stdyer.model.SRDGNSettings`.

    Returns
    -------
    The copy if `copy`, else `None`. With `key_added="domain"`, it writes:

    `obs["domain"]`
        A categorical of strings, numbered from "0" for the largest domain, or with the names in `labels_key`.
        Missing where `in_tissue == 0`.
    `obs["domain_confidence"]`
        float32, from 0 to 1. It is 1 only for the units that you labelled.
    `obsm["X_domain"]`
        float32, the embedding.
    `obsm["domain_probabilities"]`
        float32, units by domains.
    `obsm["domain_splits"]`
        Sparse float32, each unit's way down the tree of domains.
    `uns["domain"]`, `uns["domain_colors"]`
        The parameters, the diagnostics, the training history and the fitted model; a colour for each domain.

    Examples
    --------
    >>> import stdyer as st
    >>> adata = st.datasets.simulate(600, 3)
    >>> st.tl.spatial_domains(adata, 3)
    >>> list(adata.obs["domain"].cat.categories)
    ['0', '1', '2']
    """
    started = time.perf_counter()
    kind = network_type(method)
    network = kind(kind.settings_type.create(**options))
    runner = Runner(accelerator, devices, num_nodes, strategy, progress)
    check_target(get_table(data, table_key), key_added, [use_rep, spatial_key, library_key, batch_key])
    source = Source(layer, use_rep, spatial_key, library_key, batch_key, connectivity_key, bool(stack))
    tissue = read_tissue(data, source, table_key)
    check_target(get_table(data, table_key), key_added, [tissue.source.spatial_key, tissue.source.library_key])
    params: dict[str, Any] = {"rng": int(rng) if isinstance(rng, Integral) else None}
    table, prefix, rest = get_table(data, table_key), "", None
    if restrict_to is not None:
        params["restrict_to"], inside = read_restriction(table, restrict_to)
        tissue, rest, prefix = (
            tissue.select(inside),
            Rest.of(table, restrict_to[0], inside),
            params["restrict_to"]["prefix"],
        )
    logger.info(f"finding domains in {tissue.n_units} units of {len(tissue.layout.section_names)} section(s)")
    guide = None if labels_key is None else read_guide(table, labels_key, tissue.rows)
    pipeline, prepared, prediction = Pipeline.fit(tissue, n_domains, network, runner, np.random.default_rng(rng), guide)
    features = prepared.features
    del prepared
    names, colors = [f"{prefix}{name}" for name in pipeline.names], pipeline.colors.tolist()
    if labels_key is not None:
        params["labels_key"], colors = labels_key, guide_colors(table, labels_key, pipeline)
    record = new_record(pipeline, features, prediction, names, colors, **params)

    result = copy_data(data, table_key) if copy else data
    prediction = prediction.of_rows(features.tissue, guide)
    write_prediction(get_table(result, table_key), key_added, prediction, tissue.rows, record, rest)
    keys = Keys(key_added)
    logger.info(
        f"added {len(pipeline.outputs)} domains as obs[{keys.labels!r}], with obs[{keys.confidence!r}] "
        f"and obsm[{keys.embedding!r}] ({time.perf_counter() - started:.1f} s)"
    )
    return result if copy else None
