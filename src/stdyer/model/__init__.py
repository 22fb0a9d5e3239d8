"""The methods as scvi-tools models."""

from stdyer._settings import Settings, SRDGNSettings, StDyerSettings

from ._base import DomainModel
from ._srdgn import SRDGN
from ._stdyer import StDyer

__all__ = ["SRDGN", "DomainModel", "SRDGNSettings", "Settings", "StDyer", "StDyerSettings"]
