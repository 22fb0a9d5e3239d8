"""Putting consecutive sections in one frame."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from stdyer._docs import shared
from stdyer._input import Data, Source, SpatialKey, copy_data, get_table, read_tissue
from stdyer._log import logger, warn
from stdyer._preparation import prepare
from stdyer._results import check_target, clear_for
from stdyer._settings import StDyerSettings
from stdyer._utils import Seed

from ._registration import Section, register

_MIN_UNITS = 10
_POOR_CORRELATION = 0.5


@shared
def align_sections(
    data: Data,
    library_key: str | None = None,
    *,
    layer: str | None = None,
    use_rep: str | None = None,
    spatial_key: SpatialKey = "spatial",
    batch_key: str | Literal[False] | None = None,
    allow_reflection: bool | None = None,
    table_key: str | None = None,
    key_added: str = "spatial_aligned",
    rng: Seed = 0,
    copy: bool = False,
) -> Data | None:
    """Rotate and shift each section onto the one before it, in natural order or that of their categories.

    The method is that of PASTE2: partial fused Gromov-Wasserstein transport on expression and position. The sections
    may overlap only in part, and their coordinates must have the same unit of length.

    Parameters
    ----------
    {data}
    library_key
        The column of `obs` that names the sections. By default, the regions of a SpatialData table.
    {layer}
    {use_rep}
    {spatial_key}
    {batch_key}
    {table_key}
    allow_reflection
        Whether a section may have been mounted face down. By default it is mirrored only if that fits clearly better.
    {key_added}
    {rng}
    {copy}

    Returns
    -------
    The copy if `copy`, else `None`. With `key_added="spatial_aligned"`, it writes:

    `obsm["spatial_aligned"]`
        float64, the coordinates in the frame of the first section. A third coordinate is kept as it is.
    `uns["spatial_aligned"]`
        A row for each pair: the share of the `section` that lies on the `previous` one (`overlap`), the `correlation`
        of their expression there, the `angle` in degrees by which it was turned, and whether it was `mirrored`.
    """
    check_target(get_table(data, table_key), key_added, [use_rep, spatial_key])
    tissue = read_tissue(data, Source(layer, use_rep, spatial_key, library_key, batch_key), table_key)
    layout = tissue.layout
    rows, names = layout.rows(), layout.section_names
    if len(rows) < 2 or min(map(len, rows)) < _MIN_UNITS:
        raise ValueError(
            f"Aligning needs at least 2 sections of {_MIN_UNITS} units, but `library_key={library_key!r}` gives "
            f"{len(rows)}, the smallest with {min(map(len, rows))} units."
        )
    rng = np.random.default_rng(rng)
    prepared = prepare(tissue, StDyerSettings(), rng)
    profiles = prepared.features.tissue.of_rows(prepared.graph.smooth(prepared.features.factors))

    aligned = layout.coords.copy()
    fixed = Section(aligned[rows[0], :2], profiles[rows[0]])
    pairs = []
    for own, name, previous in zip(rows[1:], names[1:], names, strict=False):
        moving = Section(aligned[own, :2], profiles[own])
        match = register(moving, fixed, allow_reflection, rng)
        fixed = replace(moving, points=moving.points @ match.rotation + match.shift)
        aligned[own, :2] = fixed.points
        mirrored = bool(np.linalg.det(match.rotation) < 0)
        angle = np.degrees(np.arctan2(*match.rotation[0, ::-1]))
        pairs.append((name, previous, match.overlap, match.correlation, angle, mirrored))
        summary = f"{name!r} on {previous!r}: overlap {match.overlap:.0%}, correlation {match.correlation:.2f}"
        logger.info(f"aligned {summary}" + ", mirrored" * mirrored)
        if match.correlation < _POOR_CORRELATION:
            warn(f"A poor match for {summary}. Check that the sections are consecutive.")

    result = copy_data(data, table_key) if copy else data
    table = get_table(result, table_key)
    earlier = table.uns.get(key_added)
    is_ours = isinstance(earlier, pd.DataFrame) and {"previous", "overlap"} <= set(earlier)
    clear_for(table, key_added, lambda name: [("obsm", name), ("uns", name)], is_ours)
    table.obsm[key_added] = tissue.spread(aligned, np.nan)
    columns = ["section", "previous", "overlap", "correlation", "angle", "mirrored"]
    table.uns[key_added] = pd.DataFrame(pairs, [str(number) for number in range(len(pairs))], columns)
    return result if copy else None
