"""Batches, training stages and devices."""

from ._batches import encode_units
from ._plan import Plan, Schedule
from ._run import Hardware, run
from ._srdgn import SRDGNPlan
from ._stdyer import Stages, StDyerPlan

__all__ = ["Hardware", "Plan", "SRDGNPlan", "Schedule", "StDyerPlan", "Stages", "encode_units", "run"]
