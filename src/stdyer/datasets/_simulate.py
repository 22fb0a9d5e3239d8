"""Tissue with known domains and markers."""

from typing import Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from scipy.spatial import KDTree

from stdyer._utils import Array, Seed, blocks, check_count

_SPACING = 10.0
_N_CELL_TYPES = 4


def simulate(
    n_units: int = 4000,
    n_domains: int = 6,
    *,
    pattern: Literal["layers", "blobs"] = "layers",
    units: Literal["cells", "spots"] = "cells",
    n_sections: int = 1,
    n_genes: int = 200,
    n_markers: int = 5,
    fold_change: float = 4.0,
    depth: float = 120,
    batch_effect: float = 0.3,
    rare_share: float = 0.0,
    rare_pieces: int = 1,
    rng: Seed = 0,
) -> AnnData:
    """Simulate raw counts on tissue with known domains and marker genes.

    Parameters
    ----------
    n_units
        Units in each section.
    n_domains
        The number of domains.
    pattern
        Wavy "layers", or "blobs".
    units
        Scattered "cells" of several types that all domains share, or "spots" on a hexagonal grid.
    n_sections
        Sections, which share the pattern and the frame.
    n_genes, n_markers
        Genes in all, and markers for each domain.
    fold_change
        How much more a marker is expressed in its domain.
    depth
        The mean count of a unit.
    batch_effect
        The standard deviation of each gene's log fold change in each of several sections.
    rare_share, rare_pieces
        If the share is above 0, the last domain covers only that much of the first section, in that many discs.
    rng
        A seed or a generator.

    Returns
    -------
    Counts in `X`, positions in `obsm["spatial"]`, the domains in `obs["truth"]`, the sections in `obs["section"]`,
    and each marker's domain in `var["marker_of"]`.

    Examples
    --------
    >>> import stdyer as st
    >>> st.datasets.simulate(500, 4, n_sections=2).shape
    (1000, 200)
    """
    for name, value in {"n_units": n_units, "n_sections": n_sections, "n_markers": n_markers}.items():
        check_count(name, value, 1)
    check_count("n_domains", n_domains, 2)
    check_count("n_genes", n_genes, n_domains * n_markers)
    if pattern not in ("layers", "blobs") or units not in ("cells", "spots"):
        raise ValueError(f"Expected 'layers' or 'blobs', and 'cells' or 'spots', but got {pattern!r} and {units!r}.")
    rng = np.random.default_rng(rng)

    base = rng.lognormal(0, 0.8, n_genes)
    marker_of = np.full(n_genes, -1)
    marker_of[rng.choice(n_genes, n_domains * n_markers, replace=False)] = np.repeat(np.arange(n_domains), n_markers)
    base[marker_of >= 0] = rng.uniform(0.8, 1.6, n_domains * n_markers) * max(1, n_genes / 200)
    domain_rates = base * np.where(marker_of == np.arange(n_domains)[:, None], fold_change, 1)
    type_effects = rng.lognormal(0, 0.5 if units == "cells" else 0, (_N_CELL_TYPES, n_genes))
    type_effects[:, marker_of >= 0] = 1
    n_common = n_domains - (rare_share > 0)
    centres, discs = _spread_points(n_common, rng), 0.1 + 0.8 * _spread_points(rare_pieces, rng)

    positions, domains, counts = [], [], []
    for section in range(n_sections):
        points = rng.random((n_units, 2)) if units == "cells" else _hexagonal_grid(n_units)
        bent = points + 0.04 * np.sin(7 * points[:, ::-1])
        if pattern == "layers":
            domain = np.argsort(np.argsort(bent[:, 1])) * n_common // n_units
        else:
            domain = KDTree(centres).query(bent)[1]
        if rare_share > 0 and section == 0:
            domain[np.argsort(KDTree(discs).query(points)[0])[: round(rare_share * n_units)]] = n_common
        batch = rng.lognormal(0, batch_effect if n_sections > 1 else 0, n_genes)
        rates = (domain_rates[:, None] * type_effects * batch).reshape(-1, n_genes)
        states = domain * _N_CELL_TYPES + rng.integers(_N_CELL_TYPES, size=n_units)
        counts += [_draw_counts(rates, states[rows], depth, rng) for rows in blocks(n_units, 2**15)]
        positions.append(points * _SPACING * np.sqrt(n_units))
        domains.append(domain)

    names = [f"D{domain}" for domain in range(n_domains)]
    obs = {
        "truth": pd.Categorical.from_codes(np.concatenate(domains), names),
        "section": pd.Categorical.from_codes(
            np.repeat(np.arange(n_sections), n_units), [f"S{section}" for section in range(n_sections)]
        ),
    }
    return AnnData(
        sp.vstack(counts, format="csr"),
        obs=pd.DataFrame(obs, index=pd.RangeIndex(n_units * n_sections).astype(str)),
        var=pd.DataFrame({"marker_of": pd.Categorical.from_codes(marker_of, names)}, [f"g{g}" for g in range(n_genes)]),
        obsm={"spatial": np.concatenate(positions)},
    )


def _spread_points(n: int, rng: np.random.Generator) -> Array:
    """Random points in the unit square that keep away from each other."""
    points = rng.random((1, 2))
    for _ in range(n - 1):
        trials = rng.random((20, 2))
        points = np.vstack([points, trials[KDTree(points).query(trials)[0].argmax()]])
    return points


def _hexagonal_grid(n: int) -> Array:
    width = int(np.ceil(np.sqrt(n * np.sqrt(0.75))))
    row, column = np.divmod(np.arange(n), width)
    return np.column_stack([column + row % 2 / 2, row * np.sqrt(0.75)]) / width


def _draw_counts(rates: Array, states: Array, depth: float, rng: np.random.Generator) -> sp.csr_matrix:
    """Draw molecules one by one, so that the work follows the counts and not the genes."""
    totals = rng.poisson(depth * rng.gamma(10, 0.1, len(states)))
    molecule_states = np.repeat(states, totals)
    genes = np.empty(len(molecule_states), np.int32)
    for state in np.unique(states):
        here = np.flatnonzero(molecule_states == state)
        genes[here] = rng.permutation(
            np.repeat(np.arange(rates.shape[1]), rng.multinomial(len(here), rates[state] / rates[state].sum()))
        )
    ends = np.concatenate([[0], np.cumsum(totals)])
    counts = sp.csr_matrix((np.ones(len(genes), np.float32), genes, ends), (len(states), rates.shape[1]))
    counts.sum_duplicates()
    return counts
