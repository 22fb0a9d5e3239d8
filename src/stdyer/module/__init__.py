"""The networks, as scvi-tools modules."""

from ._base import DomainModule
from ._srdgn import SRDGNModule
from ._stdyer import StDyerModule

__all__ = ["DomainModule", "SRDGNModule", "StDyerModule"]
