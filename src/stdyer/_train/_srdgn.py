"""The training of SR-DGN."""

import numpy as np
from scipy.spatial.distance import pdist
from torch import Tensor

from stdyer._features import GeneInputs
from stdyer._input import Layout
from stdyer._prepare import TrainingSet
from stdyer._utils import Array
from stdyer.module import SRDGNModule

from ._batches import window_tensors
from ._plan import Plan, Schedule


class SRDGNPlan(Plan):
    """One stage, on batches that are drawn from across the tissue."""

    terms = ("loss", "reconstruction", "spatial", "detection")

    def __init__(
        self, module: SRDGNModule, data: TrainingSet, schedule: Schedule, rng: np.random.Generator, *, detects: bool
    ) -> None:
        super().__init__(module, data, schedule, rng)
        self.detects = detects
        self.positions = unit_positions(data.layout)[data.units]

    def make_batch(self, positions: Array) -> dict[str, Array | Tensor]:
        """Windows, where they lie, and which genes their units show."""
        data = self.data
        units = data.units[positions]
        batch: dict[str, Array | Tensor] = {
            **window_tensors(data.inputs, units, data.table[units]),
            "position": self.positions[positions],
            "section": data.layout.sections[units],
        }
        if self.detects and isinstance(data.inputs, GeneInputs):
            batch["detected"] = data.inputs.detected(units)
        return batch

    def loss_terms(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The loss and its parts."""
        output = self.module(batch)[2]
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
