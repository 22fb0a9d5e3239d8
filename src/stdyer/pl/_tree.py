"""The tree of domains."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from stdyer import _state
from stdyer._colors import related_colors
from stdyer._docs import shared
from stdyer._input import Data, get_table
from stdyer._results import Names, category_colors, get_record
from stdyer._tree import Tree
from stdyer._utils import Array, check_count

from ._drawing import MUTED, panels

# A cut is clear where its last split explains this many times more than any of the later ones.
_CLEAR_DROP = 1.4
# The last splits divide noise, and a real one gains this many times as much.
_ABOVE_NOISE = 3


@shared
def domain_tree(
    data: Data,
    *,
    key: str = "domain",
    n_domains: int | None = None,
    n_genes: int = 2,
    table_key: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how the domains split, from one at the left to many at the right.

    Each split shows the genes that are higher in either part. The bars below give the variance that each further
    domain explains, and are dark at the cuts that the data supports: after those, no split explains nearly as much.

    Parameters
    ----------
    {fitted_data}
    key
        The name of that result. A dotted line marks its cut, where its names stand.
    n_domains
        The finest cut to draw. By default twice that of the result.
    n_genes
        Genes for each side of a split.
    {table_key}
    ax
        Axes to draw on.
    """
    table = get_table(data, table_key)
    record = get_record(table, key)
    tree, (genes, patterns) = _state.decode_tree(record["model"]), _state.decode_patterns(record["model"])
    columns = np.asarray(record.get("columns", tree.domains[: tree.n_fitted]))
    level = len(columns)
    last = min(len(tree.parents), max(2 * level, 6)) if n_domains is None else n_domains
    check_count("n_domains", last, 1, len(tree.parents))
    check_count("n_genes", n_genes, 0)
    names, palette = Names.of(table, key), [*category_colors(table, key), MUTED]
    own_colors = [palette[code] for code in names.of_column[columns]]

    # The leaves stand in the order of the tree, and a node in the middle of its own.
    order = [0]
    for node in range(1, last):
        order.insert(order.index(tree.parents[node]) + 1, node)
    places = np.argsort(order).astype(float)

    def heights(n: int) -> Array:
        holders = tree.cut(n)[:last]
        return np.bincount(holders, places) / np.bincount(holders)

    (axes,) = panels(ax, 1, 1, (min(2.5 + 0.62 * last, 24), min(2.2 + 0.36 * last, 30)))
    for n in range(1, last + 1):
        here, colors = heights(n), related_colors(own_colors, tree.cut(level), tree.cut(n), tree.shares)
        widths = 1 + 7 * np.sqrt(tree.sizes(n))
        axes.hlines(here, n - 0.5, n + 0.5, colors=colors if n >= level else "grey", linewidths=widths)
        if n > 1:
            parts, means = [tree.parents[n - 1], n - 1], tree.pooled(tree.means, n)
            axes.vlines(n - 0.5, *here[parts], color="grey", linewidth=1)
            higher = np.argsort(patterns @ (means[parts[1]] - means[parts[0]]), kind="stable")
            for part, top in zip(parts, (higher, higher[::-1]), strict=True):
                text = ", ".join(genes[top[:n_genes]])
                axes.annotate(
                    text,
                    (n - 0.5, here[part]),
                    (3, 4),
                    textcoords="offset points",
                    fontsize="x-small",
                    style="italic",
                    parse_math=False,
                )
    if level <= last:
        axes.axvline(level, color="black", linestyle=":", linewidth=1)
        for height, name in zip(heights(level), names.as_text()[columns], strict=True):
            box = {"facecolor": "white", "edgecolor": "grey", "boxstyle": "round,pad=0.15"}
            axes.annotate(
                name,
                (level, height),
                (0, -4),
                textcoords="offset points",
                ha="center",
                va="top",
                fontsize="small",
                bbox=box,
                parse_math=False,
            )

    gains, room = tree.gains[1:last], 0.18 * last + 0.5
    colors = np.where(supported_cuts(tree)[2 : last + 1], "#20315f", MUTED).tolist()
    axes.bar(
        np.arange(2, last + 1),
        -room * np.sqrt(gains.clip(0) / gains.max(initial=1e-12)),
        0.6,
        last + room,
        color=colors,
    )
    axes.set(xlim=(0.5, last + 1.2), ylim=(last + room, -0.9), yticks=[])
    axes.set_xlabel("number of domains (bars: what the last split explains; dark: a clear cut)")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=min(last + 1, 25), integer=True))
    axes.spines[["top", "right", "left"]].set_visible(False)
    return axes


def supported_cuts(tree: Tree) -> Array:
    """For each number of domains from 0, whether its splits stand clear of all later ones."""
    later = np.maximum.accumulate(tree.gains[::-1])[::-1]
    clear = tree.gains[1:-1] > np.maximum(_CLEAR_DROP * later[2:], _ABOVE_NOISE * later[-(len(later) // 4) or -1])
    return np.concatenate([[False, False], clear, [False]])
