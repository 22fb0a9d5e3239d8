"""Panels, legends, and units on tissue."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from matplotlib.colors import to_rgba
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from scipy.spatial import KDTree
from shapely.plotting import patch_from_polygon

from stdyer._input import Image
from stdyer._outlines import Mosaic, dot_diameter, typical_spacing
from stdyer._utils import Array, kd_tree

AxesLike: TypeAlias = Axes | Sequence[Axes] | Array

MUTED = "#dddddd"
_MAX_DOTS = 40_000
_MAX_RASTER = 2500


class _NearestUnits(AxesImage):
    """Each pixel shows its nearest unit. It is computed anew for each view, so that zooming stays sharp."""

    def __init__(self, ax: Axes, tree: KDTree, colors: Array, reach: float) -> None:
        super().__init__(ax, origin="upper", interpolation="nearest", zorder=0.5)
        self._tree, self._reach, self._view = tree, reach, None
        self._colors = (255 * np.vstack([colors, np.zeros((1, 4), colors.dtype)])).round().astype(np.uint8)
        self.set_data(self._colors[None, -1:])
        self.set_extent((*ax.get_xlim(), *ax.get_ylim()))

    def make_image(self, renderer: Any, magnification: float = 1.0, unsampled: bool = False) -> Any:
        left, right, bottom, top = *self.axes.get_xlim(), *self.axes.get_ylim()
        width, height = np.clip(np.multiply(self.axes.bbox.size, magnification), 1, _MAX_RASTER).astype(int)
        if (view := (left, right, bottom, top, width, height)) != self._view:
            x, y = (a + (b - a) * (np.arange(n) + 0.5) / n for a, b, n in ((left, right, width), (top, bottom, height)))
            reach = max(self._reach, abs(right - left) / width)
            units = self._tree.query(np.dstack(np.meshgrid(x, y)), distance_upper_bound=reach, workers=-1)[1]
            self._view = view  # type: ignore[assignment]
            self.set_data(self._colors[units])
            self.set_extent((left, right, bottom, top))
        return super().make_image(renderer, magnification, unsampled)


class Canvas:
    """The geometry of one section, which can be painted many times. `crop` is its left, right, top and bottom."""

    def __init__(self, points: Array, size: float = 1, crop: Sequence[float] | None = None) -> None:
        self.points, self._tree = points, kd_tree(points)
        self._spacing, self._size, self._is_cropped = typical_spacing(self._tree), size, crop is not None
        self.low, self.high = self._tree.mins - self._spacing, self._tree.maxes + self._spacing
        if crop is not None:
            if np.shape(crop) != (4,) or not (np.diff(np.reshape(crop, (2, 2))) > 0).all():
                raise ValueError(f"`crop` must be (x from, x to, y from, y to), each ascending, but is {crop!r}.")
            self.low, self.high = np.reshape(crop, (2, 2)).T.astype(float)

    @property
    def aspect(self) -> float:
        """Height over width."""
        width, height = self.high - self.low
        return float(height / width)

    def paint(self, ax: Axes, colors: Array, title: str = "", images: Sequence[Image] = ()) -> None:
        """Draw each unit in its RGBA colour."""
        self._frame(ax, title, images)
        if len(self.points) > _MAX_DOTS:
            ax.add_image(_NearestUnits(ax, self._tree, colors, self._size * self._spacing))
            return
        # Over an image, smaller dots let the tissue show between them.
        diameter = self._size * dot_diameter(self._tree) * (0.85 if images else 1)
        dots = EllipseCollection(diameter, diameter, 0, units="xy", offsets=self.points, offset_transform=ax.transData)
        dots.set(facecolor=colors, linewidth=0, rasterized=len(colors) > 5000)
        ax.add_collection(dots, autolim=False)

    def outline(
        self, ax: Axes, codes: Array, colors: dict[int, Any], alpha: float, title: str, images: Sequence[Image]
    ) -> None:
        """Draw the border of each of the `codes` that has a colour, around a tint."""
        self._frame(ax, title, images)
        for code, shape in Mosaic.of(self.points, codes).shapes().items():
            if code in colors:
                tint, line = to_rgba(colors[code], 0.15 * alpha), to_rgba(colors[code], alpha)
                patch = ax.add_artist(
                    patch_from_polygon(shape, facecolor=tint, edgecolor=line, linewidth=3.4 * self._size)
                )
                # Only the inner half of the line is drawn, so that both sides of a border show.
                patch.set_clip_path(patch.get_path(), ax.transData)  # type: ignore[attr-defined]
                patch.set_clip_box(ax.bbox)
                patch.set_in_layout(False)

    def add_scale_bar(self, ax: Axes, microns_per_unit: float) -> None:
        """A round length, below the tissue."""
        most = (self.high - self.low)[0] * microns_per_unit / 4
        length = max(step for step in np.array([1, 2, 5]) * 10 ** np.floor(np.log10(most)) if step <= most)
        label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
        place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": ax.transAxes, "sep": 3}
        ax.add_artist(AnchoredSizeBar(ax.transData, length / microns_per_unit, label, frameon=False, **place))

    def _frame(self, ax: Axes, title: str, images: Sequence[Image]) -> None:
        """With y pointing down, as it does in images."""
        for image in images:
            height, width = image.pixels.shape[:2]
            transform = Affine2D(image.to_coords) + ax.transData
            white = np.quantile(image.pixels, 0.995) if image.pixels.ndim == 2 else None
            ax.imshow(image.pixels, cmap="gray", vmax=white, extent=(0, width, height, 0), transform=transform)
        margin = 0.05 * (self.high - self.low).max() if images and not self._is_cropped else 0
        (left, top), (right, bottom) = self.low - margin, self.high + margin
        ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
        ax.set_title(title, parse_math=False, fontsize="medium")
        ax.set_axis_off()


def panels(
    ax: AxesLike | None,
    n_panels: int,
    n_columns: int,
    size: tuple[float, float],
    extra_width: float = 0,
    places: Array | None = None,
) -> Array:
    """The user's axes, or new ones at these `places` of a grid, as a flat array."""
    if ax is not None:
        axes = np.array(ax, dtype=object).ravel()
        if len(axes) != n_panels:
            raise ValueError(f"This plot has {n_panels} panels, but `ax` holds {len(axes)}.")
        return axes
    places = np.arange(n_panels) if places is None else places
    n_rows = int(places.max()) // n_columns + 1
    figure = plt.figure(figsize=(n_columns * size[0] + extra_width, n_rows * size[1]), layout="compressed")
    return np.array([figure.add_subplot(n_rows, n_columns, int(place) + 1) for place in places])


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
