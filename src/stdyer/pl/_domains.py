"""Domains on the tissue."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex, to_rgba_array
from scipy.optimize import linear_sum_assignment

from stdyer._colors import further_colors
from stdyer._docs import shared
from stdyer._features import read_feature
from stdyer._input import Data, SpatialKey, find_images, get_labels, get_table, positions, read_scale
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
    labels: pd.Categorical | None = None


@shared
def domains(
    data: Data,
    *,
    key: str = "domain",
    color: str | None = None,
    groups: str | Sequence[str] | None = None,
    truth_key: str | None = None,
    sections: str | Sequence[str] | None = None,
    image: bool = True,
    outlines: bool | None = None,
    palette: str | Sequence[Any] | Mapping[str, Any] | None = None,
    crop: Sequence[float] | None = None,
    scale_bar: bool = True,
    layer: str | None = None,
    microns_per_unit: float | None = None,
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
    {data}
    {any_key}
    color
        Colour by "confidence", "border_distance", a numeric column of `obs` or a gene, and not by domain.
    groups
        Highlight these domains.
    truth_key
        Draw this annotation alongside, in matching colours.
    sections
        Draw only these sections.
    image
        Whether to draw over the histology image, where there is one.
    outlines
        Whether to draw the domains' borders, and not each unit. By default, where there is an image to be seen.
    palette
        The domains' colours: a list, a mapping from some of their names, or the name of a colormap.
    crop
        Show only the part `(x from, x to, y from, y to)`, in the coordinates.
    scale_bar
        Whether to draw one, where the scale is known.
    layer
        Read a gene from this layer. It is shown normalised and logged.
    {microns_per_unit}
    size, alpha
        The relative diameter of the units, or width of the outlines, and their opacity.
    n_columns
        Panels in a row.
    {layout_keys}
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
    palette = _chosen_colors(palette, labels, category_colors(table, key, layout))

    if color is None:
        colorings = [by_category(key, labels, palette, highlighted)]
    else:
        column = {"confidence": Keys(key).confidence, "border_distance": Keys(key).border_distance}.get(color)
        column = column if column and column in table.obs.columns else color
        if outlines:
            raise ValueError("`outlines` shows domains, so it cannot be combined with `color`.")
        note = table.uns.get(column)
        if isinstance(note, dict) and "made_from" in note and not is_current(table, note["made_from"]):
            raise ValueError(f"Domains were merged or changed after `obs[{column!r}]` was measured. Measure it again.")
        colorings = [
            _by_value(color, read_feature(table, column, layer, layout, "color"), np.isin(labels.codes, highlighted))
        ]
    if truth_key is not None:
        truth = get_labels(table, truth_key, "truth_key")
        colorings.append(by_category(truth_key, truth, _matched(truth, labels, palette), range(len(truth.categories))))

    rows = layout.rows()
    canvases = [Canvas(layout.coords[rows[section], :2], size, crop) for section in shown]
    scale, n_panels = read_scale(table, layout, microns_per_unit), len(shown) * len(colorings)
    n_columns = n_columns or (n_panels if len(shown) == 1 else min(len(shown), max(4, math.ceil(len(shown) ** 0.5))))
    # Each row of sections is followed by the row of their annotations.
    kind, (row, place) = np.arange(len(colorings))[:, None], np.divmod(np.arange(len(shown)), n_columns)
    places = None if len(shown) == 1 else ((row * len(colorings) + kind) * n_columns + place).ravel()
    side = panel_size(float(np.median([canvas.aspect for canvas in canvases])), 4.2 if n_columns < 3 else 2.8)
    axes = panels(ax, n_panels, n_columns, side, 1.3 * len(colorings) + 0.5 * (len(palette) // 17), places)

    images = [find_images(data, table, layout, section) if image else [] for section in shown]
    for coloring, own_axes in zip(colorings, axes.reshape(len(colorings), -1), strict=True):
        for section, canvas, under, panel in zip(shown, canvases, images, own_axes, strict=True):
            title = layout.section_names[section] if len(rows) > 1 else ""
            if (
                coloring.labels is not None
                and isinstance(coloring.key, dict)
                and (under if outlines is None else outlines)
            ):
                shades = {coloring.labels.categories.get_loc(name): shade for name, shade in coloring.key.items()}
                canvas.outline(panel, coloring.labels.codes[rows[section]], shades, alpha, title, under)
            else:
                canvas.paint(
                    panel, coloring.colors[rows[section]] * np.array([1, 1, 1, alpha], np.float32), title, under
                )
            if scale_bar and scale.unit == "µm":
                canvas.add_scale_bar(panel, scale.factors[section])
        beside = own_axes[min(n_columns, len(own_axes)) - 1]
        if isinstance(coloring.key, dict):
            add_legend(beside, list(coloring.key), list(coloring.key.values()), coloring.title)
        else:
            add_colorbar(beside, coloring.key, coloring.title)
    return axes[0] if n_panels == 1 else axes


def _chosen_colors(palette: Any, labels: pd.Categorical, usual: list[str]) -> list[str]:
    names = [str(name) for name in labels.categories]
    if isinstance(palette, Mapping):
        chosen = dict(zip(positions(list(palette), names, "palette"), palette.values(), strict=True))
        return [to_hex(chosen.get(code, color)) for code, color in enumerate(usual)]
    if isinstance(palette, str):
        shades = colormaps[palette]
        palette = shades(np.arange(shades.N) if len(names) <= shades.N <= 20 else np.linspace(0, 1, len(names)))
    if palette is not None and len(palette) < len(names):
        raise ValueError(f"`palette` has {len(palette)} colours for {len(names)} domains.")
    return usual if palette is None else [to_hex(color) for color in palette[: len(names)]]


def by_category(title: str, labels: pd.Categorical, palette: list[str], shown: Sequence[int]) -> _Coloring:
    """The categories `shown` in their colours, and the rest muted."""
    # The last colour is that of the code -1, a missing label.
    colors = to_rgba_array([palette[code] if code in shown else MUTED for code in range(len(palette) + 1)])
    legend = {labels.categories[code]: palette[code] for code in shown}
    return _Coloring(title, colors.astype(np.float32)[labels.codes], legend, labels)


def _by_value(title: str, values: Array | pd.Categorical, shown: Array) -> _Coloring:
    if isinstance(values, pd.Categorical):
        raise ValueError(f"`color={title!r}` is not numeric. Pass a categorical column as `key`.")
    finite = values[np.isfinite(values)]
    limits = (0, 1) if title == "confidence" or len(finite) == 0 else np.quantile(finite, [0, 0.995])
    limits = limits if limits[1] > limits[0] else (limits[0], finite.max() + 1e-9)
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
