"""Instances of domains, their contacts, and distances to them."""

import re
from collections.abc import Sequence
from typing import Literal

import geopandas
import numpy as np
import pandas as pd

from stdyer._docs import shared
from stdyer._input import Data, SpatialKey, positions
from stdyer._keys import Keys
from stdyer._outlines import Mosaic
from stdyer._results import check_target, write_derived
from stdyer._utils import Array, check_count

from ._sections import Labelled

MIN_UNITS = 5


@shared
def domain_instances(
    data: Data,
    *,
    key: str = "domain",
    min_units: int = MIN_UNITS,
    microns_per_unit: float | None = None,
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> geopandas.GeoDataFrame:
    """Find and measure each connected piece of each domain: every islet, follicle or tumour nest.

    Borders run midway between units, in the plane. Pieces that touch only at a point are separate.

    Parameters
    ----------
    {data}
    {any_key}
    min_units
        A smaller piece is a speck, and no instance.
    {microns_per_unit}
    {layout_keys}

    Returns
    -------
    One row for each instance, named by its domain and its rank in size, such as "islet_0". It has the `domain`,
    `section`, `n_units`, `area`, `perimeter` (with that of its holes), `elongation` (1 for a disc), `at_edge` (whether
    the edge of the tissue cuts it), the `unit` of length, and its polygon in the coordinates. It writes
    `obs["domain_instance"]`, which is missing in specks.

    Examples
    --------
    >>> import stdyer as st
    >>> adata = st.datasets.simulate(3000, 3, rare_share=0.1, rare_pieces=4)
    >>> int(st.tl.domain_instances(adata, key="truth")["domain"].value_counts()["D2"])
    4
    """
    check_count("min_units", min_units, 1)
    labelled = Labelled.read(data, key, microns_per_unit, spatial_key, library_key, table_key)
    tables, codes, n_found = [], np.full(len(labelled.labels), -1), 0
    for section, (rows, mosaic) in enumerate(labelled.mosaics()):
        own = measure_instances(mosaic, labelled.scale.factors[section], min_units)
        found = pd.Index(own.index).get_indexer(mosaic.pieces)
        codes[rows] = np.where(found >= 0, found + n_found, -1)
        own.insert(1, "section", section)
        tables.append(own.assign(unit=labelled.scale.unit, geometry=mosaic.polygons()[own.index]))
        n_found += len(own)
    instances = pd.concat(tables, ignore_index=True).sort_values(["domain", "n_units"], ascending=[True, False])
    codes = np.append(np.argsort(instances.index), -1)[codes]
    instances["domain"] = pd.Categorical.from_codes(instances["domain"], labelled.names)
    instances["section"] = pd.Categorical.from_codes(instances["section"], labelled.layout.section_names)
    ranks = instances.groupby("domain", observed=True).cumcount()
    instances.index = pd.Index(instances["domain"].astype(str) + "_" + ranks.astype(str), name="instance")
    write_derived(labelled.table, Keys(key).instance, pd.Categorical.from_codes(codes, list(instances.index)), key)
    return geopandas.GeoDataFrame(instances)


def measure_instances(mosaic: Mosaic, scale: float, min_units: int) -> pd.DataFrame:
    """The pieces that are instances, by their number in the `mosaic`."""
    sizes = np.bincount(mosaic.pieces, minlength=len(mosaic.labels))
    pieces = {
        "domain": mosaic.labels,
        "n_units": sizes,
        "area": mosaic.areas * scale**2,
        "perimeter": mosaic.perimeters * scale,
        "elongation": mosaic.elongations,
        "at_edge": mosaic.total(mosaic.outside == mosaic.surround) > 0,
    }
    return pd.DataFrame(pieces)[(mosaic.labels >= 0) & (sizes >= min_units)]


@shared
def domain_contacts(
    data: Data,
    *,
    key: str = "domain",
    microns_per_unit: float | None = None,
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> pd.DataFrame:
    """Measure the border that each pair of domains shares.

    Parameters
    ----------
    {data}
    {any_key}
    {microns_per_unit}
    {layout_keys}

    Returns
    -------
    One row for each `section` and each pair of a `domain` and an `other` that it has. `length` is their shared border,
    in `unit`. `expected` deals all of the section's borders among the pairs by the products of their areas, and
    `ratio` is the length over that.

    Examples
    --------
    >>> import stdyer as st
    >>> contacts = st.tl.domain_contacts(st.datasets.simulate(900, 3), key="truth")
    >>> (contacts["length"] > 0).tolist()
    [True, False, True]
    """
    labelled = Labelled.read(data, key, microns_per_unit, spatial_key, library_key, table_key)
    tables = [
        measure_contacts(mosaic, labelled.scale.factors[section], len(labelled.names)).assign(section=section)
        for section, (_, mosaic) in enumerate(labelled.mosaics())
    ]
    contacts = pd.concat(tables, ignore_index=True)[["section", "domain", "other", "length", "expected"]]
    for column, names in (
        ("section", labelled.layout.section_names),
        ("domain", labelled.names),
        ("other", labelled.names),
    ):
        contacts[column] = pd.Categorical.from_codes(contacts[column], names)
    return contacts.assign(ratio=contacts["length"] / contacts["expected"], unit=labelled.scale.unit)


def measure_contacts(mosaic: Mosaic, scale: float, n_domains: int) -> pd.DataFrame:
    """Each pair of the domains that occur."""
    inside, outside = mosaic.labels[mosaic.inside], mosaic.labels[mosaic.outside]
    between, lengths = (inside >= 0) & (outside >= 0), np.zeros((n_domains, n_domains))
    np.add.at(lengths, (inside[between], outside[between]), mosaic.smooth_lengths[between] * scale / 2)
    areas = np.bincount(mosaic.labels[mosaic.labels >= 0], mosaic.areas[mosaic.labels >= 0], n_domains)
    first, second = np.nonzero(np.triu(np.outer(areas, areas), 1))
    shared_lengths, products = (lengths + lengths.T)[first, second], areas[first] * areas[second]
    expected = shared_lengths.sum() * products / (products.sum() or 1)
    return pd.DataFrame({"domain": first, "other": second, "length": shared_lengths, "expected": expected})


@shared
def distance_to_domain(
    data: Data,
    domain: str | Sequence[str],
    *,
    key: str = "domain",
    key_added: str | None = None,
    microns_per_unit: float | None = None,
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> None:
    """Measure each unit's distance to the border of a domain: negative inside, and positive outside.

    From inside, the edge of the tissue is no border.

    Parameters
    ----------
    {data}
    domain
        A domain, or several that are taken together.
    {any_key}
    key_added
        The name of the result. By default such as "distance_to_tumour".
    {microns_per_unit}
    {layout_keys}

    Returns
    -------
    It writes `obs[key_added]`: float32, and NaN in a section without that border. Its unit is in
    `uns[key_added]["unit"]`.

    Examples
    --------
    >>> import stdyer as st
    >>> adata = st.datasets.simulate(600, 3)
    >>> st.tl.distance_to_domain(adata, "D1", key="truth")
    >>> bool(((adata.obs["distance_to_D1"] < 0) == (adata.obs["truth"] == "D1")).all())
    True
    """
    labelled = Labelled.read(data, key, microns_per_unit, spatial_key, library_key, table_key)
    chosen = positions(domain, labelled.names, "domain")
    if key_added is None:
        key_added = "distance_to_" + re.sub(r"[^\w.-]+", "_", "_".join(labelled.names[code] for code in chosen))
    check_target(labelled.table, key_added, [key, labelled.layout.spatial_key, labelled.layout.library_key])
    write_derived(labelled.table, key_added, signed_distances(labelled, chosen), key, unit=labelled.scale.unit)


def signed_distances(labelled: Labelled, chosen: list[int]) -> Array:
    """From every unit to the border of the `chosen` domains."""
    inside = np.isin(labelled.labels.codes, chosen)
    distances = np.full(len(inside), np.nan, np.float32)
    for (rows, mosaic), scale in zip(labelled.mosaics(inside.astype(int)), labelled.scale.factors, strict=True):
        for side, sign in ((inside[rows], -1), (~inside[rows], 1)):
            distances[rows[side]] = sign * scale * mosaic.distances(np.flatnonzero(side), 1, sign > 0)
    return distances
