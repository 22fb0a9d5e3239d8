"""Charts about a fit."""

from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stdyer._colors import plain_colors
from stdyer._docs import shared
from stdyer._input import Data, Layout, get_labels, get_table, read_groups
from stdyer._results import category_colors, get_record, result_layout
from stdyer._utils import Array, cross_count

from ._drawing import AxesLike, add_legend, panels

_TERM_TITLES = {"kl_z": "KL of the embedding", "kl_y": "KL of the domain"}


@shared
def composition(
    data: Data,
    *,
    key: str = "domain",
    condition_key: str | None = None,
    sample_key: str | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the share of each domain in each section, or in the donors of each condition.

    Parameters
    ----------
    {data}
    {any_key}
    condition_key
        The column of `obs` with the conditions. Each donor is then a point, and a dash marks their mean.
    sample_key
        The column of `obs` with the donors. By default the sections.
    library_key
        The column of `obs` with a bar for each group. By default the sections of the fit.
    {table_key}
    ax
        Axes to draw on.
    """
    table = get_table(data, table_key)
    labels = get_labels(table, key)
    layout = result_layout(data, key, None, sample_key or library_key, table_key)
    if condition_key is not None:
        return _by_condition(table, labels, layout, condition_key, ax)
    counts = cross_count(layout.sections, labels.codes, (len(layout.section_names), len(labels.categories)))
    shares = counts / np.array([[len(rows)] for rows in layout.rows()])
    colors = category_colors(table, key, layout)
    height = max(1 + 0.28 * len(shares), 0.8 + 0.2 * min(len(colors), 17))
    (axes,) = panels(ax, 1, 1, (5, height), extra_width=1)
    bars = np.arange(len(shares))
    for share, end, color in zip(shares.T, shares.cumsum(axis=1).T, colors, strict=True):
        axes.barh(bars, share, left=end - share, color=color, edgecolor="white", linewidth=0.5)
    axes.set_yticks(bars, layout.section_names, parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(bars) - 0.5, -0.5), xlabel="share of the section's units")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right", "left"]].set_visible(False)
    add_legend(axes, list(labels.categories), colors, key)
    return axes


def _by_condition(table: AnnData, labels: pd.Categorical, samples: Layout, condition_key: str, ax: Axes | None) -> Axes:
    rows = np.flatnonzero(samples.sections >= 0)
    conditions, names = read_groups(table, condition_key, "condition_key", rows)
    n_domains, colors = len(labels.categories), plain_colors(len(names))
    (axes,) = panels(ax, 1, 1, (1.2 + n_domains * (0.2 + 0.2 * len(names)), 3.2), extra_width=1.5)
    for code, color in enumerate(colors):
        own = rows[conditions == code]
        counts = cross_count(samples.sections[own], labels.codes[own], (len(samples.section_names), n_domains))
        shares = counts[counts.any(axis=1)] / counts[counts.any(axis=1)].sum(axis=1, keepdims=True)
        width = 0.75 / len(names)
        x = np.arange(n_domains) + width * (code - (len(names) - 1) / 2)
        spread = 0.5 * width * ((np.arange(len(shares))[:, None] + 0.5) / len(shares) - 0.5)
        axes.scatter(x + spread, shares, s=14, color=color, linewidth=0, clip_on=False)
        axes.hlines(shares.mean(axis=0), x - 0.42 * width, x + 0.42 * width, color=color, linewidth=1.2)
    longest = max(len(str(name)) for name in labels.categories)
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if longest > 6 else {}
    axes.set_xticks(range(n_domains), labels.categories, parse_math=False, **slant)
    axes.set(ylabel="share of the donor's units", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    add_legend(axes, names, colors, condition_key)
    return axes


@shared
def history(data: Data, *, key: str = "domain", table_key: str | None = None, ax: AxesLike | None = None) -> Array:
    """Draw each term of the loss over the steps of training. Dotted lines part the stages.

    Parameters
    ----------
    {fitted_data}
    key
        The name of that result.
    {table_key}
    ax
        Axes to draw on, one for each term.
    """
    losses = get_record(get_table(data, table_key), key)["history"]
    terms = [name for name in losses if name not in ("loss", "step", "round", "stage")]
    axes = panels(ax, len(terms), len(terms), (2.7, 2.4))
    steps = losses["step"].to_numpy()
    for panel, term in zip(axes, terms, strict=True):
        panel.plot(steps, losses[term])
        for change in np.flatnonzero(np.diff(losses["stage"])) if "stage" in losses else ():
            panel.axvline(steps[change : change + 2].mean(), color="grey", linestyle=":", linewidth=1)
        panel.set_title(_TERM_TITLES.get(term, term), fontsize="medium")
        panel.set(xlabel="step", xlim=(0, steps[-1] + 1))
        panel.spines[["top", "right"]].set_visible(False)
    return axes


@shared
def n_domains(data: Data, *, key: str = "domain", table_key: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the evidence for each number of domains, after a fit that chose it.

    Parameters
    ----------
    {fitted_data}
    key
        The name of that result.
    {table_key}
    ax
        Axes to draw on.
    """
    record = get_record(get_table(data, table_key), key)
    if "n_domains_evidence" not in record:
        raise ValueError("The number of domains was given, so no others were tried. Fit without `n_domains`.")
    evidence, chosen = record["n_domains_evidence"], int(record["params"]["n_domains"])
    (axes,) = panels(ax, 1, 1, (5.5, 3.2))
    for name in evidence.columns.drop(["n_domains", "score"]):
        axes.plot(evidence["n_domains"], evidence[name], linewidth=1, label=name.replace("_", " "))
    axes.plot(evidence["n_domains"], evidence["score"], "o-", color="black", markersize=4, label="score")
    axes.axvline(chosen, color="grey", linestyle=":", label=f"chosen: {chosen}")
    axes.set(xlabel="number of domains", ylabel="evidence")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1.01, 1))
    return axes
