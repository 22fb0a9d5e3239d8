"""Simulated tissue, and published data to try the package on."""

from ._published import diabetes, osmfish, starmap_mpfc, visium_muscle
from ._simulate import simulate

__all__ = ["diabetes", "osmfish", "simulate", "starmap_mpfc", "visium_muscle"]
