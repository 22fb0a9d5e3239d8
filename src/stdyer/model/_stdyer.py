"""The stDyer model."""

from stdyer._settings import StDyerSettings
from stdyer.module import StDyerModule
from stdyer.train import StDyerPlan

from ._base import DomainModel


class StDyer(DomainModel):
    """A graph-attention Gaussian-mixture VAE on a dynamic graph, after the stDyer paper.

    See :class:`DomainModel` for the arguments and :class:`StDyerSettings` for the options.

    Examples
    --------
    >>> import stdyer as st
    >>> adata = st.datasets.simulate(600, 3)
    >>> st.model.StDyer.setup_anndata(adata)
    >>> model = st.model.StDyer(adata, n_domains=3)
    >>> model.train()
    >>> model.predict(soft=True).shape
    (600, 3)
    """

    method = "stdyer"
    settings_type = StDyerSettings
    _module_cls = StDyerModule
    _training_plan_cls = StDyerPlan
