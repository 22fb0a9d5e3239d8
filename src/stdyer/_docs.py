"""Descriptions of the parameters that many functions share."""

from collections.abc import Callable
from inspect import cleandoc
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable)

_TABLE_KEY = """table_key
        The table of a SpatialData that has several."""
_PARAMETERS = {
    "data": """data
        An AnnData or a SpatialData.""",
    "any_key": """key
        The column of `obs` with the domains: a result, or labels of your own.""",
    "microns_per_unit": """microns_per_unit
        The length of one unit of the coordinates. By default it is read from Visium, Xenium and MERSCOPE data, or
        from a column of `obs` with this name. Without it, lengths are in the units of the coordinates.""",
    "table_key": _TABLE_KEY,
    "layout_keys": f"""spatial_key, library_key
        Where the coordinates and the sections are, as in :func:`~stdyer.tl.spatial_domains`. By default, as in the fit.
    {_TABLE_KEY}""",
    "overwrite": """overwrite
        Whether to replace an existing file.""",
}


def shared(function: _Function) -> _Function:
    """Fill in each `{name}` of a docstring."""
    # Python 3.13 strips the indentation of docstrings, and earlier ones do not.
    lines = cleandoc(function.__doc__ or "")
    for name, text in _PARAMETERS.items():
        lines = lines.replace(f"{{{name}}}", text.replace("\n    ", "\n"))
    function.__doc__ = lines
    return function
