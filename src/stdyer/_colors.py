"""Colours under which touching domains are easy to tell apart."""

from collections.abc import Iterator
from colorsys import hls_to_rgb, rgb_to_hls
from itertools import cycle

import colorcet
import numpy as np
from matplotlib.colors import to_hex, to_rgb
from scipy.spatial.distance import cdist
from skimage.color import rgb2lab

from stdyer._input import Layout
from stdyer._utils import Array, kd_tree, subsample

_FEW = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#17becf", "#e377c2", "#8c564b", "#e3c728", "#20315f"]
# A distance in CIELAB at which two small dots clearly differ.
_DISTINCT = 45


def domain_colors(layout: Layout | None, labels: Array, n_domains: int) -> list[str]:
    """One colour for each domain. Negative `labels` are missing."""
    palette = _FEW if n_domains <= len(_FEW) else colorcet.b_glasbey_category10[: n_domains + n_domains // 2]
    lab = rgb2lab(np.array([to_rgb(color) for color in palette]))
    distances = cdist(lab, lab).clip(max=_DISTINCT)
    touching = np.zeros((n_domains, n_domains), bool) if layout is None else _touching(layout, labels, n_domains)
    chosen = np.full(n_domains, -1)
    uses = np.zeros(len(palette))
    for domain in np.argsort(-touching.sum(axis=1), kind="stable"):
        beside = chosen[touching[domain] & (chosen >= 0)]
        contrast = distances[:, beside].min(axis=1, initial=_DISTINCT)
        chosen[domain] = np.where(uses == uses.min(), contrast, -1).argmax()
        uses[chosen[domain]] += 1
    return [palette[index] for index in chosen]


def plain_colors(n: int) -> list[str]:
    """For `n` things that do not lie on a map."""
    return domain_colors(None, np.zeros(0, int), n)


def qupath_class(name: str, color: str) -> dict[str, object]:
    """A domain as a classification in QuPath's GeoJSON."""
    return {"name": name, "color": [round(255 * part) for part in to_rgb(color)]}


def related_colors(colors: list[str], holders: Array, new_holders: Array, shares: Array) -> list[str]:
    """Colours for another cut of a tree, whose leaves have these `shares`, and lie in these nodes in either cut.

    A node has the colour of its largest part. The other parts of a divided node get lighter and darker shades.
    """
    overlap = np.zeros((new_holders.max() + 1, len(colors)))
    np.add.at(overlap, (new_holders, holders), shares)
    sources, found = overlap.argmax(axis=1), [""] * len(overlap)
    for source, color in enumerate(colors):
        parts = np.flatnonzero(sources == source)
        hue, lightness, saturation = rgb_to_hls(*to_rgb(color))
        # The shade nearest to the colour itself is left to it.
        shades = np.linspace(0.22, 0.84, max(len(parts), 3))
        shades = np.delete(shades, np.abs(shades - lightness).argmin())[::-1]
        for rank, part in enumerate(parts[np.argsort(-overlap[parts, source], kind="stable")]):
            turn = 0.03 * (-1) ** rank * (len(parts) > 3)
            found[part] = color if rank == 0 else to_hex(hls_to_rgb((hue + turn) % 1, shades[rank - 1], saturation))
    return found


def further_colors(used: list[str]) -> Iterator[str]:
    """Colours that are not among those `used`."""
    return cycle(color for color in colorcet.b_glasbey_category10[len(_FEW) :] if color not in used)


def _touching(layout: Layout, labels: Array, n_domains: int) -> Array:
    touching = np.zeros((n_domains, n_domains), bool)
    sections = layout.rows()
    for rows in sections:
        rows = subsample(rows[labels[rows] >= 0], max(1000, 30_000 // len(sections)), np.random.default_rng(0))
        if len(rows) > 1:
            points = layout.coords[rows]
            near = kd_tree(points).query(points, min(6, len(rows)), workers=-1)[1]
            touching[labels[rows, None], labels[rows[near]]] = True
    np.fill_diagonal(touching, False)
    return touching | touching.T
