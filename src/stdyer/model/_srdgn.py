"""The SR-DGN model."""

from stdyer._settings import SRDGNSettings
from stdyer.module import SRDGNModule
from stdyer.train import SRDGNPlan

from ._base import DomainModel


class SRDGN(DomainModel):
    """A spatially regularised graph-attention autoencoder followed by a mixture, after the SR-DGN paper.

    See :class:`DomainModel` for the arguments and :class:`SRDGNSettings` for the options.
    """

    method = "srdgn"
    settings_type = SRDGNSettings
    _module_cls = SRDGNModule
    _training_plan_cls = SRDGNPlan
