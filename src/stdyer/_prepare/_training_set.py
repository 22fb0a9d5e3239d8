"""The units that a model trains on, and the views of them from which its mixtures start."""

from dataclasses import dataclass

import numpy as np

from stdyer._cluster import Profiles
from stdyer._features import Inputs
from stdyer._graph import nearest_among, steer, window_mean, with_self
from stdyer._input import Layout, Tissue
from stdyer._settings import Settings
from stdyer._utils import Array, blocks, thread_map

from ._preparation import Prepared, fit_preparation

# The neighbours in the finest view, which keeps small domains sharp.
N_FINE = 4

_CANDIDATES_PER_NEIGHBOR = 3
_SCALES = (2 / 3, 1, 4 / 3)
_N_LINKS = 6


@dataclass(frozen=True)
class TrainingSet:
    """The whole tissue, and the ascending `units` of it that training draws from.

    `candidates` lists a wider circle of neighbours for each of these units, beginning with its row of `table`.
    It is pickled for spawned ranks, so it must not hold the matrix, which may be an open file.
    """

    inputs: Inputs
    table: Array
    layout: Layout
    units: Array
    candidates: Array
    profiles: Profiles


def prepare_training(tissue: Tissue, settings: Settings, rng: np.random.Generator) -> tuple[Prepared, TrainingSet]:
    """Fit the preparation, and gather what training needs."""
    prepared, units, space = fit_preparation(tissue, settings, rng)
    table = prepared.table
    candidates = table[units]
    if space is not None and settings.radius is None:
        wider = space.nearest(units, _CANDIDATES_PER_NEIGHBOR * table.shape[1])[:, table.shape[1] :]
        candidates = np.hstack([candidates, np.where(prepared.empty[wider], -1, wider)])
    profiles = _profiles(prepared, tissue.layout.coords if space is None else space.coords, units, candidates)
    return prepared, TrainingSet(prepared.inputs(settings), table, tissue.layout, units, candidates, profiles)


def _profiles(prepared: Prepared, coords: Array, units: Array, candidates: Array) -> Profiles:
    factors, table = prepared.factors, prepared.table
    k = table.shape[1]
    smooth = np.empty_like(factors)

    def average(rows: slice) -> None:
        smooth[rows] = prepared.profiles(np.arange(rows.start, rows.stop))

    thread_map(average, blocks(len(table), 2**16))
    contrast = np.concatenate(
        [((smooth[candidates[rows]] - smooth[units[rows], None]) ** 2).sum(axis=2) for rows in blocks(len(units), 2048)]
    )
    along = steer(coords, units, candidates, contrast)
    links = nearest_among(coords[units], prepared.tissue.layout.sections[units], _N_LINKS)
    centre = factors[units].mean(axis=0)
    own = factors[units] - centre
    # Sections never line up exactly, which already blurs the layers of a stack.
    size = 0.75 * k if prepared.tissue.source.stack else k
    steered = [
        window_mean(factors, with_self(units, along[:, : max(1, round(scale * size))])) - centre for scale in _SCALES
    ]
    fine = window_mean(factors, with_self(units, table[units, :N_FINE])) - centre
    return Profiles(own / prepared.preparation.projection.scale, fine, smooth[units] - centre, steered, links, k)
