"""Each domain beside its genes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from stdyer._docs import shared
from stdyer._features import Expression
from stdyer._input import Data, get_labels, get_table, positions, read_matrix, read_raw
from stdyer._keys import Keys
from stdyer._results import Names, category_colors, result_layout
from stdyer._utils import Array, check_count

from ._domains import by_category
from ._drawing import AxesLike, Canvas, add_colorbar, panel_size, panels


@shared
def svg(
    data: Data,
    *,
    key: str = "svg_ig",
    n_genes: int = 4,
    groups: str | Sequence[str] | None = None,
    section: str | None = None,
    size: float = 1,
    table_key: str | None = None,
    ax: AxesLike | None = None,
) -> Array:
    """Draw each domain beside the expression of its top genes.

    Parameters
    ----------
    data
        Data with a result of :func:`stdyer.tl.svg_ig`.
    key
        The name of that result.
    n_genes
        Genes for each domain. Their expression is shown normalised and logged.
    groups
        Draw only these domains.
    section
        The section to draw. By default the first.
    size
        The relative diameter of the units.
    {table_key}
    ax
        Axes to draw on: a row of `1 + n_genes` for each domain.

    Returns
    -------
    The axes, as domains by panels.
    """
    check_count("n_genes", n_genes, 1)
    table = get_table(data, table_key)
    if key not in table.uns:
        raise KeyError(f"`uns[{key!r}]` does not exist. Run `stdyer.tl.svg_ig` first.")
    ranking = table.uns[key]
    domain_key = ranking["params"]["groupby"]
    labels = get_labels(table, domain_key)
    names = [str(name) for name in labels.categories]
    shown = positions(groups, names, "groups")
    ranked_as = _ranked_as(table, ranking, names)
    if groups is None and "restrict_to" in table.uns.get(domain_key, {}).get("params", {}):
        shown = [code for code in shown if ranked_as[code] in (None, *ranking["names"].dtype.names)]
    if changed := [names[code] for code in shown if ranked_as[code] not in ranking["names"].dtype.names]:
        raise ValueError(f"The domains {changed} were changed after the genes were ranked. Run `svg_ig` again.")
    genes = np.array([ranking["names"][ranked_as[code]][:n_genes] for code in shown], dtype=str)
    matrix = (
        read_raw(table) if ranking["params"]["use_raw"] else read_matrix(table, ranking["params"].get("layer"), None)
    )
    first_column = {name: column for column, name in reversed(list(enumerate(np.asarray(matrix.genes))))}
    if missing := sorted(set(genes.ravel().tolist()) - set(first_column)):
        raise KeyError(f"The genes {missing} are no longer in the data. Run `svg_ig` again.")

    layout = result_layout(data, domain_key, None, None, table_key)
    rows = layout.rows()[positions(section, layout.section_names, "section")[0]]
    placed = np.flatnonzero(layout.sections >= 0)
    columns = np.array([first_column[gene] for gene in genes.ravel()])
    expression = Expression.of(matrix.select(placed), layout.sections[placed]).values(columns)
    expression = expression[np.searchsorted(placed, rows)].tocsc()
    palette = category_colors(table, domain_key, layout)
    canvas = Canvas(layout.coords[rows, :2], size)
    width, height = panel_size(canvas.aspect, 1.9)
    n_columns = 1 + genes.shape[1]
    axes = panels(ax, len(shown) * n_columns, n_columns, (width + 0.4, height)).reshape(len(shown), n_columns)
    for position, code in enumerate(shown):
        colors = by_category(domain_key, labels[rows], palette, [code]).colors
        canvas.paint(axes[position, 0], colors, f"{domain_key} {names[code]}")
        for rank, panel in enumerate(axes[position, 1:]):
            values = expression[:, [position * genes.shape[1] + rank]].toarray().ravel()
            top = np.quantile(values, 0.995)
            scale = ScalarMappable(
                Normalize(values.min(), top if top > values.min() else values.max() + 1e-9), "viridis"
            )
            canvas.paint(panel, scale.to_rgba(values).astype(np.float32), genes[position, rank])
            panel.title.set_style("italic")
            add_colorbar(panel, scale)
    return axes


def _ranked_as(table: AnnData, ranking: dict[str, Any], names: list[str]) -> list[str | None]:
    """The name under which each domain's genes are listed."""
    then = ranking.get("made_from", {}).get("names")
    key = ranking["params"]["groupby"]
    if Keys(key).probabilities not in table.obsm:
        return list(names)
    current = Names.of(table, key)
    if then is None:  # Release 0.1.0 left no note, but numbers can only be those of the fit.
        if ranking["names"].dtype.names != tuple(map(str, range(len(current.of_column)))):
            return list(names)
        then = ranking["names"].dtype.names
    return current.earlier(np.array(list(then), dtype=str))
