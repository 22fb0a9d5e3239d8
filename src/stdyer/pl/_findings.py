"""Gradients, and differences between conditions."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy import stats

from stdyer._colors import plain_colors
from stdyer._docs import shared
from stdyer._features import read_feature
from stdyer._input import Data, SpatialKey, positions, read_groups
from stdyer._utils import Array, check_count, group_means
from stdyer.tl._geometry import signed_distances
from stdyer.tl._sections import Labelled

from ._drawing import AxesLike, add_legend, panels

_MIN_BIN_UNITS = 5
_TITLES = {"share": "share of the units", "instance_size": "size of instances", "instance_number": "instances per area"}


@shared
def gradient(
    data: Data,
    domain: str | Sequence[str],
    features: str | Sequence[str],
    *,
    key: str = "domain",
    sample_key: str | None = None,
    max_distance: float | None = None,
    n_bins: int = 20,
    layer: str | None = None,
    microns_per_unit: float | None = None,
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
    ax: AxesLike | None = None,
) -> Array:
    """Draw genes or cell types against the signed distance to a domain.

    A line is the mean of the samples' means, and its band is their 95% interval.

    Parameters
    ----------
    {data}
    domain
        A domain, or several that are taken together.
    features
        Genes, or columns of `obs`, with a panel for each. A categorical column gives the share of each category.
    {any_key}
    sample_key
        The column of `obs` with the samples, such as donors. By default the sections.
    max_distance
        How far to look on either side. By default, the range of nine units in ten on each.
    n_bins
        Steps along the distance.
    layer
        Read the genes from this layer. They are shown normalised and logged.
    {microns_per_unit}
    {layout_keys}
    ax
        Axes to draw on, one for each feature.
    """
    check_count("n_bins", n_bins, 2)
    labelled = Labelled.read(data, key, microns_per_unit, spatial_key, library_key, table_key)
    chosen, features = positions(domain, labelled.names, "domain"), np.atleast_1d(np.asarray(features)).tolist()
    columns = [read_feature(labelled.table, name, layer, labelled.layout, "features") for name in features]
    distances = signed_distances(labelled, chosen)
    rows = np.flatnonzero(np.isfinite(distances))
    if len(rows) == 0:
        raise ValueError(f"The domain {domain!r} has no border with other tissue.")
    samples = (
        labelled.layout.sections[rows]
        if sample_key is None
        else read_groups(labelled.table, sample_key, "sample_key", rows)[0]
    )
    reach = [
        np.quantile(side, 0.9) if len(side) else 0 for side in (-distances[distances < 0], distances[distances > 0])
    ]
    step = (sum(reach) if max_distance is None else 2 * max_distance) / n_bins
    # The border is an edge of the bins, so that none blends both sides.
    n_inside = n_bins // 2 if max_distance else math.ceil(reach[0] / step)
    bins = np.floor(distances[rows] / step).astype(int) + n_inside
    cells = np.where((bins >= 0) & (bins < n_bins), samples * n_bins + bins, -1)
    middles = (np.arange(n_bins) - n_inside + 0.5) * step

    has_legend = any(isinstance(column, pd.Categorical) for column in columns)
    axes = panels(ax, len(features), min(len(features), 3), (5.8 if has_legend else 4.2, 2.9))
    for panel, name, column in zip(axes, features, columns, strict=True):
        names, label = [name], "mean"
        if isinstance(column, pd.Categorical):
            values, names, label = (
                sp.csr_array(sp.eye_array(len(column.categories) + 1))[column.codes[rows]][:, :-1],
                list(column.categories),
                "share of the units",
            )
        else:
            values = column[rows, None]
        counted = (cells >= 0) & (isinstance(column, pd.Categorical) or np.isfinite(column[rows]))
        means, errors = _over_samples(values[counted], cells[counted], samples.max() + 1, n_bins)
        colors = plain_colors(len(names))
        for mean, error, color in zip(means.T, errors.T, colors, strict=True):
            panel.plot(middles, mean, color=color)
            panel.fill_between(middles, mean - error, mean + error, color=color, alpha=0.18, linewidth=0)
        panel.axvline(0, color="grey", linestyle=":", linewidth=1)
        shown = " and ".join(labelled.names[code] for code in chosen)
        panel.set_xlabel(f"distance to {shown} ({labelled.scale.unit}); negative inside", parse_math=False)
        panel.set_title(name, parse_math=False, fontsize="medium")
        panel.set_ylabel(label)
        panel.spines[["top", "right"]].set_visible(False)
        if isinstance(column, pd.Categorical):
            panel.set_ylim(bottom=0)
            add_legend(panel, names, colors, "", max_rows=11)
    return axes


def _over_samples(values: Array | sp.csr_array, cells: Array, n_samples: int, n_bins: int) -> tuple[Array, Array]:
    """Bins by features: the mean over the samples that have enough units there, and half of its 95% interval."""
    means = group_means(values, cells, n_samples * n_bins).reshape(n_samples, n_bins, -1)
    too_few = np.bincount(cells, minlength=n_samples * n_bins).reshape(n_samples, n_bins, 1) < _MIN_BIN_UNITS
    means = np.ma.masked_where(np.broadcast_to(too_few, means.shape), means)
    n = means.count(axis=0)
    errors = stats.t.ppf(0.975, n - 1) * means.std(axis=0).filled(np.nan) / np.sqrt((n - 1).clip(1))
    return means.mean(axis=0).filled(np.nan), errors


def comparison(
    tests: pd.DataFrame,
    *,
    measures: str | Sequence[str] | None = None,
    max_rows: int = 20,
    alpha: float = 0.05,
    ax: AxesLike | None = None,
) -> Array:
    """Draw the effects of :func:`stdyer.tl.compare_domains` with their intervals, in a panel for each measure.

    Parameters
    ----------
    tests
        Its result, or some rows of it.
    measures
        Draw only these.
    max_rows
        A panel shows at most this many domains or contacts, those with the smallest p-values.
    alpha
        A point is filled where `padj` is below this.
    ax
        Axes to draw on, one for each measure.
    """
    if not isinstance(tests, pd.DataFrame) or tests.empty:
        raise TypeError("Pass the table that `stdyer.tl.compare_domains` returns, with at least one row.")
    is_contact = tests["measure"].str.startswith("contact with ")
    tests = tests.assign(
        kind=tests["measure"].mask(is_contact, "contact"),
        row=tests["domain"].mask(is_contact, tests["domain"] + " with " + tests["measure"].str[len("contact with ") :]),
    )
    kinds, contrasts = list(tests["kind"].unique()), list(tests["contrast"].unique())
    kinds = [kinds[position] for position in positions(measures, kinds, "measures")]
    colors = plain_colors(len(contrasts))
    height = min(max_rows, tests[tests["kind"].isin(kinds)].groupby("kind")["row"].nunique().max())
    axes = panels(ax, len(kinds), len(kinds), (3.0, 1.1 + height * (0.12 + 0.1 * len(contrasts))), extra_width=2.4)
    for panel, kind in zip(axes, kinds, strict=True):
        own = tests[tests["kind"] == kind]
        own = own[own["row"].isin(own.groupby("row")["pvalue"].min().nsmallest(max_rows).index)]
        places, names = pd.factorize(own["row"])
        for number, (contrast, color) in enumerate(zip(contrasts, colors, strict=True)):
            rows = own[own["contrast"] == contrast]
            y = places[own["contrast"] == contrast] + 0.6 * ((number + 0.5) / len(contrasts) - 0.5)
            panel.hlines(y, rows["low"], rows["high"], color=color, linewidth=1.2)
            faces = np.where(rows["padj"] < alpha, color, "white")
            panel.scatter(rows["effect"], y, s=26, facecolors=faces, edgecolors=color, zorder=3)
        panel.axvline(0, color="grey", linestyle=":", linewidth=1)
        panel.set_yticks(range(len(names)), names, parse_math=False, fontsize="small")
        panel.set(xlabel="log2 fold change", ylim=(len(names) - 0.5, -0.5))
        panel.set_title(_TITLES.get(kind, kind), fontsize="medium")
        panel.spines[["top", "right"]].set_visible(False)
    add_legend(axes[-1], contrasts, colors, f"filled: adjusted p < {alpha}")
    return axes
