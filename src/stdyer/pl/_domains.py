"""Domains on the tissue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array
from scipy.optimize import linear_sum_assignment

from stdyer._colors import further_colors
from stdyer._input import Data, SpatialKey, find_images, get_column, get_labels, get_table, positions
from stdyer._keys import Keys
from stdyer._results import category_colors, is_current, result_layout
from stdyer._utils import Array, cross_count

from ._drawing import MUTED, AxesLike, Canvas, add_colorbar, add_legend, panel_size, panels


@dataclass(frozen=True)
class _Coloring:
    """The colour of each unit, and what explains it: the colours of names, or a scale."""

    title: str
    colors: Array
    key: dict[Any, str] | ScalarMappable


def domains(
    data: Data,
    *,
    key: str = "domain",
    color: str | None = None,
    groups: str | Sequence[str] | None = None,
    truth_key: str | None = None,
    sections: str | Sequence[str] | None = None,
    image: bool = True,
    size: float = 1,
    alpha: float = 1,
    n_columns: int | None = None,
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
    ax: AxesLike | None = None,
) -> Axes | Array:
    """Draw the domains, with one panel for each section.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    key
        The column of `obs` with the domains.
    color
        Colour by "confidence", "border_distance" or any numeric column of `obs`, and not by domain.
    groups
        Highlight these domains.
    truth_key
        Draw this annotation alongside, in matching colours.
    sections
        Draw only these sections.
    image
        Whether to draw over the histology image, where there is one.
    size, alpha
        The relative diameter and the opacity of the units.
    n_columns
        Panels in a row.
    spatial_key, library_key, table_key
        As in :func:`stdyer.tl.spatial_domains`; by default those of the fit.
    ax
        Axes to draw on, one for each panel.

    Returns
    -------
    The axes; an array of them if there are several panels.
    """
    table = get_table(data, table_key)
    labels = get_labels(table, key)
    layout = result_layout(data, key, spatial_key, library_key, table_key)
    shown = positions(sections, layout.section_names, "sections")
    highlighted = positions(groups, [str(name) for name in labels.categories], "groups")
    palette = category_colors(table, key, layout)

    if color is None:
        colorings = [by_category(key, labels, palette, highlighted)]
    else:
        column = {"confidence": Keys(key).confidence, "border_distance": Keys(key).border_distance}.get(color)
        column = column if column and column in table.obs.columns else color
        note = table.uns.get(column)
        if isinstance(note, dict) and "made_from" in note and not is_current(table, note["made_from"]):
            raise ValueError(f"Domains were merged or changed after `obs[{column!r}]` was measured. Measure it again.")
        colorings = [_by_value(color, get_column(table, column, "color"), np.isin(labels.codes, highlighted))]
    if truth_key is not None:
        truth = get_labels(table, truth_key, "truth_key")
        colorings.append(by_category(truth_key, truth, _matched(truth, labels, palette), range(len(truth.categories))))

    rows = layout.rows()
    canvases = [Canvas(layout.coords[rows[section], :2], size) for section in shown]
    n_panels = len(shown) * len(colorings)
    n_columns = n_columns or (n_panels if len(shown) == 1 else min(len(shown), max(4, math.ceil(len(shown) ** 0.5))))
    side = panel_size(float(np.median([canvas.aspect for canvas in canvases])), 4.2 if n_columns < 3 else 2.8)
    axes = panels(ax, n_panels, n_columns, side, extra_width=1.3 * len(colorings) + 0.5 * (len(palette) // 17))

    images = [find_images(data, table, layout, section) if image else [] for section in shown]
    for coloring, own_axes in zip(colorings, axes.reshape(len(colorings), -1), strict=True):
        for section, canvas, under, panel in zip(shown, canvases, images, own_axes, strict=True):
            colors = coloring.colors[rows[section]] * np.array([1, 1, 1, alpha], np.float32)
            title = layout.section_names[section] if len(rows) > 1 else ""
            canvas.paint(panel, colors, title, under)
        beside = own_axes[min(n_columns, len(own_axes)) - 1]
        if isinstance(coloring.key, dict):
            add_legend(beside, list(coloring.key), list(coloring.key.values()), coloring.title)
        else:
            add_colorbar(beside, coloring.key, coloring.title)
    return axes[0] if n_panels == 1 else axes


def by_category(title: str, labels: pd.Categorical, palette: list[str], shown: Sequence[int]) -> _Coloring:
    """The categories `shown` in their colours, and the rest muted."""
    # The last colour is that of the code -1, a missing label.
    colors = to_rgba_array([palette[code] if code in shown else MUTED for code in range(len(palette) + 1)])
    legend = {labels.categories[code]: palette[code] for code in shown}
    return _Coloring(title, colors.astype(np.float32)[labels.codes], legend)


def _by_value(title: str, column: pd.Series, shown: Array) -> _Coloring:
    if not pd.api.types.is_numeric_dtype(column):
        raise ValueError(f"`color={title!r}` is not numeric. Pass a categorical column as `key`.")
    values = column.to_numpy(float, na_value=np.nan)
    finite = values[np.isfinite(values)]
    limits = (0, 1) if title == "confidence" or len(finite) == 0 else np.quantile(finite, [0, 0.995])
    scale = ScalarMappable(Normalize(*limits), "viridis")
    colors = scale.to_rgba(np.ma.masked_invalid(values)).astype(np.float32)
    colors[~shown | np.isnan(values)] = to_rgba_array(MUTED)
    return _Coloring(title, colors, scale)


def _matched(truth: pd.Categorical, labels: pd.Categorical, palette: list[str]) -> list[str]:
    """Each annotated region gets the colour of the domain with its name, or that matches it best, or else a new one."""
    overlap = cross_count(truth.codes, labels.codes, (len(truth.categories), len(palette)))
    same_name = np.array(truth.categories, dtype=str)[:, None] == np.array(labels.categories, dtype=str)
    # Numbers are no names: the "0" of one clustering has nothing to do with that of another.
    same_name &= ~np.char.isdigit(np.array(labels.categories, dtype=str))
    matches = dict(zip(*linear_sum_assignment(overlap + same_name * (len(labels) + 1), maximize=True), strict=True))
    spare = further_colors(palette)
    return [palette[matches[region]] if region in matches else next(spare) for region in range(len(overlap))]
