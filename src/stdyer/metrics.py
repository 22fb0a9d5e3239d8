"""Scores for a set of domains."""

from typing import Literal

import numpy as np
import pandas as pd
from sklearn import metrics

from stdyer._docs import shared
from stdyer._input import Data, SpatialKey, get_labels, get_table
from stdyer._keys import Keys
from stdyer._results import result_layout
from stdyer._utils import Array, Seed, kd_tree, subsample

__all__ = ["evaluate"]

_N_NEIGHBORS = 6
_MAX_SILHOUETTE_UNITS = 5000
_MAX_CONTINUITY_UNITS = 100_000


@shared
def evaluate(
    data: Data,
    *,
    key: str = "domain",
    truth_key: str | None = None,
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Score domains, in each section and pooled.

    Parameters
    ----------
    {data}
    {any_key}
    truth_key
        The column of `obs` with an annotation. Units without one are left out of ARI and NMI.
    {layout_keys}
    rng
        A seed or a generator, for the samples.

    Returns
    -------
    A row "pooled", after one for each section if there are several. A score that is undefined is NaN.

    `ari`, `nmi`
        Agreement with the annotation, if there is one.
    `silhouette`, `davies_bouldin`
        Separation in `obsm["X_domain"]`, if it exists. The silhouette uses at most 5,000 units.
    `continuity`
        The share of a unit's 6 nearest neighbours that have its label, over at most 100,000 units of a section.

    Examples
    --------
    >>> import stdyer as st
    >>> scores = st.metrics.evaluate(st.datasets.simulate(600, 3), key="truth", truth_key="truth")
    >>> float(scores.loc["pooled", "ari"])
    1.0
    """
    table = get_table(data, table_key)
    labels = get_labels(table, key).codes
    truth = None if truth_key is None else get_labels(table, truth_key, "truth_key").codes
    embedding = np.asarray(table.obsm[Keys(key).embedding]) if Keys(key).embedding in table.obsm else None
    layout = result_layout(data, key, spatial_key, library_key, table_key)
    generator = np.random.default_rng(rng)

    def score(rows: Array, continuity: float) -> dict[str, float]:
        scores = {}
        if truth is not None:
            known = rows[truth[rows] >= 0]
            for name, function in {
                "ari": metrics.adjusted_rand_score,
                "nmi": metrics.normalized_mutual_info_score,
            }.items():
                scores[name] = function(truth[known], labels[known]) if len(known) else np.nan
        if embedding is not None:
            sample = subsample(rows, _MAX_SILHOUETTE_UNITS, generator)
            for name, function, units in (
                ("silhouette", metrics.silhouette_score, sample),
                ("davies_bouldin", metrics.davies_bouldin_score, rows),
            ):
                defined = 1 < len(np.unique(labels[units])) < len(units)
                scores[name] = function(embedding[units], labels[units]) if defined else np.nan
        return scores | {"continuity": continuity}

    sections = [rows[labels[rows] >= 0] for rows in layout.rows()]
    continuity = np.array([_continuity(layout.coords[rows], labels[rows], generator) for rows in sections])
    pooled = np.ma.average(np.ma.masked_invalid(continuity), weights=list(map(len, sections)))
    scores, index = [score(np.flatnonzero(labels >= 0), float(pooled))], ["pooled"]
    if len(sections) > 1:
        scores, index = [*map(score, sections, continuity), *scores], layout.section_names + index
    return pd.DataFrame(scores, index, dtype=float)


def _continuity(coords: Array, labels: Array, rng: np.random.Generator) -> float:
    if len(coords) < 2:
        return np.nan
    units = subsample(np.arange(len(coords)), _MAX_CONTINUITY_UNITS, rng)
    k = min(_N_NEIGHBORS, len(coords) - 1)
    around = kd_tree(coords).query(coords[units], k + 1)[1]
    return float((((labels[around] == labels[units, None]).sum(axis=1) - 1) / k).clip(0).mean())
