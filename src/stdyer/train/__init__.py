"""The training plans, as in scvi-tools."""

from ._plan import Plan
from ._srdgn import SRDGNPlan
from ._stdyer import StDyerPlan

__all__ = ["Plan", "SRDGNPlan", "StDyerPlan"]
