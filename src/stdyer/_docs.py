"""Descriptions of the parameters that many functions share."""

from collections.abc import Callable
from inspect import cleandoc
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable)

_PARAMETERS = {
    "layer": """layer
        Read the expression from this layer, and not from `X`.""",
    "use_rep": """use_rep
        Read this entry of `obsm`, or this categorical column of `obs` such as cell types, and not the expression.""",
    "spatial_key": """spatial_key
        The entry of `obsm` with 2 or 3 coordinates, or a list of columns of `obs`. With the default, a SpatialData
        table takes the positions of the elements that it annotates, and other usual places are searched too.""",
    "library_key": """library_key
        The column of `obs` that names each unit's section. By default, the regions of a SpatialData table,
        with those that adjoin taken together. `False` says that there is one section.""",
    "batch_key": """batch_key
        The column of `obs` whose groups differ for technical reasons. By default, the sections. `False` turns the
        correction off.""",
    "graph_keys": """connectivity_key
        Use this graph in `obsp`, such as squidpy's "spatial_connectivities", and build none.
    stack
        The sections are consecutive and aligned, in category order: link units across adjacent sections too.""",
    "devices": """devices, num_nodes
        As in Lightning. "auto" is one device, or all the processes that `torchrun` started.
    strategy
        How several devices are launched. By default "ddp" in a script and "ddp_fork" in a notebook.
    progress
        Whether to show a progress bar. By default, in terminals and notebooks.""",
    "accelerator": """accelerator
        "cpu", "cuda", or "auto" for a CUDA GPU when there is one.""",
    "rng": """rng
        A seed or a generator.""",
    "copy": """copy
        Return a changed copy, and leave `data` as it is.""",
    "key_added": """key_added
        The name of the result.""",
    "data": """data
        An AnnData or a SpatialData. Its rows, the cells, spots or bins, are called units.""",
    "fitted_data": """data
        Data with a result of :func:`stdyer.tl.spatial_domains`.""",
    "any_key": """key
        The column of `obs` with the domains: a result, or labels of your own.""",
    "microns_per_unit": """microns_per_unit
        The length of one unit of the coordinates. By default it is read from Visium, Xenium and MERSCOPE data, or
        from a column of `obs` with this name. Without it, lengths are in the units of the coordinates.""",
    "table_key": """table_key
        The table of a SpatialData that has several.""",
    "layout_keys": """spatial_key, library_key
        Where the coordinates and the sections are, as in :func:`~stdyer.tl.spatial_domains`.
        By default, as in the fit.""",
    "overwrite": """overwrite
        Whether to replace an existing file.""",
}
_PARAMETERS["layout_keys"] += "\n    " + _PARAMETERS["table_key"]


def shared(function: _Function) -> _Function:
    """Fill in each `{name}` of a docstring."""
    # Python 3.13 strips the indentation of docstrings, and earlier ones do not.
    lines = cleandoc(function.__doc__ or "")
    for name, text in _PARAMETERS.items():
        lines = lines.replace(f"{{{name}}}", text.replace("\n    ", "\n"))
    function.__doc__ = lines
    return function
