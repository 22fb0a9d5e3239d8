"""Panels, legends, and units on tissue."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D
from scipy.spatial import KDTree

from stdyer._input import Image
from stdyer._outlines import typical_spacing
from stdyer._utils import Array, subsample

AxesLike: TypeAlias = Axes | Sequence[Axes] | Array

MUTED = "#dddddd"
_MAX_DOTS = 40_000
_MAX_RASTER = 1000


class Canvas:
    """The geometry of one section, which can be painted many times."""

    def __init__(self, points: Array, size: float = 1) -> None:
        self.points = points
        tree = KDTree(points, balanced_tree=False, compact_nodes=False)
        spacing = typical_spacing(tree)
        self.low, self.high = tree.mins - spacing, tree.maxes + spacing
        nearest = np.median(tree.query(subsample(points, 2000, np.random.default_rng(0)), [min(2, tree.n)])[0])
        # Spots on a grid just touch, and scattered cells overlap a little.
        self.diameter = size * max(0.95 * nearest, 0.62 * spacing)
        self.pixel_units = None
        if len(points) > _MAX_DOTS:
            # Dots would be smaller than pixels, so each pixel shows its nearest unit.
            step = (self.high - self.low).max() / min(_MAX_RASTER, 3 * math.sqrt(len(points)))
            x, y = (np.arange(low + step / 2, high, step) for low, high in zip(self.low, self.high, strict=True))
            self.high = self.low + step * np.array([len(x), len(y)])
            reach = max(step, size * spacing)
            self.pixel_units = tree.query(np.dstack(np.meshgrid(x, y)), distance_upper_bound=reach, workers=-1)[1]

    @property
    def aspect(self) -> float:
        """Height over width."""
        width, height = self.high - self.low
        return float(height / width)

    def paint(self, ax: Axes, colors: Array, title: str = "", images: Sequence[Image] = ()) -> None:
        """Draw each unit in its RGBA colour, with y pointing down as it does in images."""
        for image in images:
            height, width = image.pixels.shape[:2]
            transform = Affine2D(image.to_coords) + ax.transData
            white = np.quantile(image.pixels, 0.995) if image.pixels.ndim == 2 else None
            ax.imshow(image.pixels, cmap="gray", vmax=white, extent=(0, width, height, 0), transform=transform)
        if self.pixel_units is None:
            # Over an image, smaller dots let the tissue show between them.
            diameter = self.diameter * (0.85 if images else 1)
            dots = EllipseCollection(
                diameter, diameter, 0, units="xy", offsets=self.points, offset_transform=ax.transData
            )
            dots.set(facecolor=colors, linewidth=0, rasterized=len(colors) > 5000)
            ax.add_collection(dots)
        else:
            pixels = np.vstack([colors, np.zeros((1, 4), colors.dtype)])[self.pixel_units]
            ax.imshow(pixels, extent=(self.low[0], self.high[0], self.high[1], self.low[1]))
        margin = 0.05 * (self.high - self.low).max() if images else 0
        (left, top), (right, bottom) = self.low - margin, self.high + margin
        ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
        ax.set_title(title, parse_math=False, fontsize="medium")
        ax.set_axis_off()


def panels(
    ax: AxesLike | None, n_panels: int, n_columns: int, size: tuple[float, float], extra_width: float = 0
) -> Array:
    """The user's axes, or new ones on a grid, as a flat array."""
    if ax is not None:
        axes = np.array(ax, dtype=object).ravel()
        if len(axes) != n_panels:
            raise ValueError(f"This plot has {n_panels} panels, but `ax` holds {len(axes)}.")
        return axes
    n_rows = math.ceil(n_panels / n_columns)
    figure = plt.figure(figsize=(n_columns * size[0] + extra_width, n_rows * size[1]), layout="compressed")
    return np.array([figure.add_subplot(n_rows, n_columns, number + 1) for number in range(n_panels)])


def panel_size(aspect: float, side: float) -> tuple[float, float]:
    """Width and height in inches, with room for a title."""
    stretch = math.sqrt(np.clip(aspect, 0.4, 2.5))
    return side / stretch, side * stretch + 0.35


def add_legend(ax: Axes, names: Sequence[Any], colors: Sequence[Any], title: str, max_rows: int = 17) -> None:
    """A legend to the right of `ax`."""
    handles = [Line2D([], [], marker="o", linestyle="", color=color, markersize=7) for color in colors]
    legend = ax.legend(
        handles,
        ["?"] * len(handles),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        borderaxespad=0,
        frameon=False,
        ncols=max(1, math.ceil(len(handles) / max_rows)),
        handletextpad=0.1,
        columnspacing=0.6,
        fontsize="small",
        alignment="left",
    )
    # Names are set afterwards, because matplotlib hides those that start with "_" and reads "$" as maths.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=str(name), parse_math=False)
    legend.get_title().set_parse_math(False)


def add_colorbar(ax: Axes, scale: ScalarMappable, label: str = "") -> None:
    """A slim colour bar to the right of `ax`."""
    bar = ax.figure.colorbar(scale, cax=ax.inset_axes((1.03, 0.2, 0.035, 0.6)))
    bar.set_label(label, parse_math=False)
    bar.ax.tick_params(labelsize="x-small")
    bar.ax.set_frame_on(False)
