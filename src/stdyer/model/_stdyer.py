"""The stDyer model."""

import numpy as np

from stdyer._prepare import N_FINE, Prepared, TrainingSet
from stdyer._settings import StDyerSettings
from stdyer._train import Hardware, Stages, StDyerPlan, run
from stdyer.module import StDyerModule

from ._base import DomainModel, Trained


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
    settings: StDyerSettings

    def _new_module(self, n_input: int, n_domains: int) -> StDyerModule:
        s = self.settings
        return StDyerModule(
            n_input,
            n_domains,
            encoder_layers=s.encoder_layers,
            n_hidden=s.n_hidden,
            n_latent=s.n_latent,
            attention=s.attention,
            n_nearest=N_FINE if s.fine_pooling else 0,
            neighbor_weight=s.neighbor_weight,
        )

    def _train_module(
        self, data: TrainingSet, prepared: Prepared, hardware: Hardware, progress: bool | None, rng: np.random.Generator
    ) -> Trained:
        s = self.settings
        k = data.table.shape[1]
        n_core = min(k, s.n_core_neighbors or max(1, k // 3))
        stages = Stages(
            s.rounds, s.start, s.dynamic_graph, n_core, s.core_first, s.rewire_encoder, s.anchor_weight, s.kl_weight
        )
        schedule = self._schedule(sum(s.rounds), weight_decay=0, gradient_clip=5)
        plan = StDyerPlan(self.module, data, schedule, stages, rng)
        self.to_device(run(plan, hardware, progress))
        return Trained(plan.votes.cpu().numpy(), plan.history())
