"""The options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer


def option(description: str, *names: str, **settings: Any) -> Any:
    """An option whose default the description explains."""
    return typer.Option(*names, help=description, show_default=False, **settings)


Inputs = Annotated[
    list[Path],
    typer.Argument(metavar="INPUT...", exists=True, help="Vendors' folders, .h5ad files or .zarr stores."),
]
Result = Annotated[Path, typer.Argument(metavar="INPUT", exists=True, help="An .h5ad or .zarr file with domains.")]
Output = Annotated[Path, option("A copy of the input with the results: .h5ad or .zarr.", "--output", "-o")]
Samples = Annotated[Path | None, option("A sample sheet: a CSV file with a row for each input.", exists=True)]
Key = Annotated[str, typer.Option(help="The column of obs with the domains.")]
Layer = Annotated[str | None, option("Read this layer, and not X.")]
UseRep = Annotated[str | None, option("Read this entry of obsm or column of obs, and not the expression.")]
SpatialKey = Annotated[str, typer.Option(help="The entry of obsm with the coordinates, or columns of obs as x,y.")]
LibraryKey = Annotated[str | None, option("The column that names the sections, or False for one.")]
BatchKey = Annotated[str | None, option("The column of batches, or False. By default the sections.")]
ConnectivityKey = Annotated[str | None, option("Use this graph in obsp, and build none.")]
Stack = Annotated[bool, option("Link consecutive, aligned sections.", "--stack")]
TableKey = Annotated[str | None, option("The table of a SpatialData store that has several.")]
Microns = Annotated[float | None, option("The length of one unit of the coordinates, if the data does not tell.")]
Markers = Annotated[bool, option("Also rank each domain's marker genes.", "--markers")]
Table = Annotated[Path | None, option("Save each unit's label: .csv, or .geojson for QuPath.")]
MarkerTable = Annotated[Path | None, option("Save the marker genes: .csv.")]
Plot = Annotated[Path | None, option("Save a figure: .png, .pdf or .svg.")]
Report = Annotated[Path | None, option("Save a report to open in a browser: .html.")]
Accelerator = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
Overwrite = Annotated[bool, option("Replace existing output.", "--overwrite")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]

_OTHER_NAMES = {"rng": "seed", "section": "labels-section", "column": "labels-column", "condition_key": "condition"}


def column_or_false(value: str | None) -> Any:
    """`False` turns an option off."""
    return False if value == "False" else value


def in_flags(message: str, flags: set[str]) -> str:
    """With the function's arguments spelt as these options of the command line."""

    def flag(match: re.Match[str]) -> str:
        name = "--" + _OTHER_NAMES.get(match[1], match[1].replace("_", "-"))
        if name not in flags:
            return match[0]
        return name if match[2] is None or match[2] == "True" else f"{name} {match[2].strip(chr(39))}"

    message = message.replace("`stdyer.tl.spatial_domains`", "`stdyer run`")
    return re.sub(r"`(\w+)(?:=([^`]*))?`", flag, message.replace("`stdyer.tl.transfer_domains`", "`stdyer transfer`"))
