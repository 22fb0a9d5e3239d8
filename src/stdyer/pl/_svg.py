"""Each domain beside its genes."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from stdyer._input import Data, Matrix, get_labels, get_table, read_matrix
from stdyer._results import category_colors, get_record, result_layout
from stdyer._utils import Array, check_count

from ._domains import by_category, positions
from ._drawing import AxesLike, Canvas, add_colorbar, panel_size, panels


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
        Genes for each domain. Counts are shown normalised and logged.
    groups
        Draw only these domains.
    section
        The section to draw. By default the first.
    size
        The relative diameter of the units.
    table_key
        The table of a SpatialData that has several.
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
    if unranked := [names[code] for code in shown if names[code] not in ranking["names"].dtype.names]:
        raise ValueError(f"The domains {unranked} were renamed after the genes were ranked. Run `svg_ig` again.")
    genes = np.array([ranking["names"][names[code]][:n_genes] for code in shown], dtype=str)
    first_column = {name: column for column, name in reversed(list(enumerate(table.var_names)))}
    if missing := sorted(set(genes.ravel().tolist()) - set(first_column)):
        raise KeyError(f"The genes {missing} are no longer in the data. Run `svg_ig` again.")

    layout = result_layout(data, domain_key, None, None, table_key)
    rows = layout.rows()[positions(section, layout.section_names, "section")[0]]
    is_counts = get_record(table, domain_key)["params"]["input_kind"] == "counts"
    matrix = read_matrix(table, ranking["params"].get("layer"), None)
    expression = _expression(matrix, rows, [first_column[gene] for gene in genes.ravel()], is_counts)
    palette = category_colors(table, domain_key, labels, layout)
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


def _expression(matrix: Matrix, rows: Array, columns: list[int], is_counts: bool) -> sp.csc_array:
    parts, totals = zip(*matrix.map_chunks(lambda _, chunk: (chunk[:, columns], chunk.sum(axis=1))), strict=True)
    values, depth = sp.vstack(parts, format="csr")[rows], np.concatenate(totals)[rows].clip(1)
    return (sp.diags_array(np.median(depth) / depth) @ values).log1p().tocsc() if is_counts else values.tocsc()
