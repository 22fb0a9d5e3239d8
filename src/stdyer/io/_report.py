"""One page that shows a result, and on which its reader can draw."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import jinja2
from bokeh import events, models
from bokeh.embed import json_item
from bokeh.palettes import Viridis256
from bokeh.plotting import figure
from bokeh.resources import Resources

from stdyer._docs import shared
from stdyer._input import Data, SpatialKey
from stdyer._output import check_output, staged
from stdyer.tl._sections import Labelled

from ._read import File
from ._report_data import page_data
from ._report_text import findings, methods


@shared
def write_report(
    data: Data,
    path: File,
    *,
    key: str = "domain",
    title: str | None = None,
    overwrite: bool = False,
    microns_per_unit: float | None = None,
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> None:
    """Write one HTML file that works offline, for someone who does not use Python.

    It has a map of each section, the domains' sizes and markers at each level of the tree, the diagnostics, and a
    paragraph of methods. Its reader can rename domains, draw regions, and save a file for :func:`read_labels`.

    The maps show a random sample where there are over 150,000 units in a section, or 400,000 in all. The tables count
    all units.

    Parameters
    ----------
    {data}
    path
        An `.html` file.
    {any_key}
    title
        The heading. By default the file's name.
    {overwrite}
    {microns_per_unit}
    {layout_keys}
    """
    path = Path(path)
    check_output(path, (".html",), overwrite)
    labelled = Labelled.read(data, key, microns_per_unit, spatial_key, library_key, table_key)
    content = page_data(data, labelled, key)
    sources = files("stdyer.io")
    page = jinja2.Template(sources.joinpath("report.html").read_text("utf-8"), autoescape=True).render(
        title=title or path.stem,
        # The map stays text, because Bokeh needs its entries in their order and the template would sort them.
        data=content | {"plot": json.dumps(json_item(_map())), "viridis": Viridis256},
        findings=findings(labelled, key),
        methods=methods(labelled, key),
        library=Resources("inline", components=["bokeh", "bokeh-gl"], log_level="error").render_js(),
        script=sources.joinpath("report.js").read_text("utf-8"),
    )
    with staged(path) as target:
        target.write_text(page, encoding="utf-8")


def _map() -> Any:
    """An empty map, which the page's script fills."""
    zoom = models.WheelZoomTool(zoom_on_axis=False)
    plot = figure(
        tools=[models.PanTool(name="pan"), zoom, models.LassoSelectTool(name="lasso", continuous=False, renderers=[])],
        toolbar_location=None,
        active_scroll=zoom,
        x_range=(0, 1),
        y_range=(1, 0),
        sizing_mode="stretch_both",
        output_backend="webgl",
        min_border=0,
        outline_line_color=None,
        name="map",
    )
    plot.axis.visible = plot.grid.visible = False

    def source(name: str, *columns: str) -> models.ColumnDataSource:
        return models.ColumnDataSource({column: [] for column in columns}, name=name)

    plot.image_url("url", "x", "y", "w", "h", anchor="top_left", source=source("images", "url", "x", "y", "w", "h"))
    color = {"field": "value", "transform": models.LinearColorMapper(["grey"], low=0, high=1, name="colors")}
    units = source("units", "x", "y", "value")
    dots = plot.circle("x", "y", radius=1, fill_color=color, line_color=None, source=units, name="dots")
    dots.nonselection_glyph = None
    regions = source("regions", "xs", "ys", "x", "y", "name")
    plot.patches("xs", "ys", source=regions, fill_color="white", fill_alpha=0.3, line_color="black", line_width=2)
    plot.text(
        "x", "y", "name", source=regions, anchor="center", text_color="black", background_fill_color="white", padding=3
    )
    for event, handler in ((events.SelectionGeometry, "lassoed"), (events.MouseMove, "pointed")):
        plot.js_on_event(event, models.CustomJS(code=f"window.report.{handler}(cb_obj)"))
    return plot
