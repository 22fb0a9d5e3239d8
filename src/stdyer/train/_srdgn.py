"""The training of SR-DGN."""

from functools import cached_property

import numpy as np
from scipy.spatial.distance import pdist
from torch import Tensor

from stdyer._features import GeneInputs
from stdyer._input import Layout
from stdyer._utils import Array

from ._data import window_tensors
from ._plan import Plan


class SRDGNPlan(Plan):
    """One stage, on batches that are drawn from across the tissue. See :class:`Plan` for the arguments."""

    terms = ("loss", "reconstruction", "spatial", "detection")

    @cached_property
    def positions(self) -> Array:
        """Where the training units lie."""
        return unit_positions(self.data.layout)[self.data.units]

    def make_batch(self, positions: Array) -> dict[str, Array | Tensor]:
        """Windows, where they lie, and which genes their units show."""
        data = self.data
        units = data.units[positions]
        batch: dict[str, Array | Tensor] = {
            **window_tensors(data.inputs, units, data.neighbors[units]),
            "position": self.positions[positions],
            "section": data.layout.sections[units],
        }
        if isinstance(data.inputs, GeneInputs) and data.inputs.is_expression:
            batch["detected"] = data.inputs.detected(units)
        return batch

    def loss_terms(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The loss and its parts."""
        output = self.module(batch, loss_kwargs=self.loss_kwargs)[2]
        return {"loss": output.loss, **output.extra_metrics}


def unit_positions(layout: Layout) -> Array:
    """Coordinates in units of their section's diameter."""
    positions = np.empty(layout.coords.shape, np.float32)
    directions = np.random.default_rng(0).standard_normal((64, layout.coords.shape[1]))
    for rows in layout.rows():
        points = layout.coords[rows] - layout.coords[rows].mean(axis=0)
        outermost = points[[(points @ direction).argmax() for direction in directions]]
        positions[rows] = points / (pdist(outermost).max() or 1)
    return positions
