"""The SR-DGN model."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from torch import Tensor

from stdyer._cluster import start_labels, tied_gaussians
from stdyer._input import read_tissue
from stdyer._prepare import Prepared, TrainingSet
from stdyer._settings import SRDGNSettings
from stdyer._train import Hardware, SRDGNPlan, encode_units, run
from stdyer._utils import check_memory
from stdyer.module import SRDGNModule

from ._base import DomainModel, Trained


class SRDGN(DomainModel):
    """A spatially regularised graph-attention autoencoder followed by a mixture, after the SR-DGN paper.

    See :class:`DomainModel` for the arguments and :class:`SRDGNSettings` for the options.
    """

    method = "srdgn"
    settings_type = SRDGNSettings
    settings: SRDGNSettings
    module: SRDGNModule

    def get_normalized_expression(
        self, adata: AnnData | None = None, *, gene_list: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Denoised expression of the model's genes, or of those in `gene_list`; units by genes.

        It is on the scale of `log1p` after normalising to the median count, or on that of the input if that was scaled.
        """
        prepared = self._prepare(self._own_tissue() if adata is None else read_tissue(adata, self.source))
        genes = self._fit.preparation.genes
        names = pd.Index(genes.names)
        columns = np.arange(len(names)) if gene_list is None else names.get_indexer_for(gene_list)
        if (columns < 0).any():
            raise KeyError(f"The model does not use the genes {pd.Index(gene_list).difference(names).tolist()}.")
        check_memory(4 * len(columns) * prepared.tissue.n_units, "Denoising without a short `gene_list`")

        def decode(x: Tensor, mask: Tensor) -> tuple[Tensor]:
            return (self.module.decoder(self.module.encode(x, mask)[1])[:, columns],)

        (values,) = encode_units(decode, self.device, prepared.gene_inputs(), prepared.table)
        values *= genes.std[columns]
        values += genes.mean[columns]
        if prepared.reader.kind.is_expression:
            values.clip(0, out=values)
        return pd.DataFrame(values, (self.adata if adata is None else adata).obs_names, names[columns])

    def _new_module(self, n_input: int, n_domains: int) -> SRDGNModule:
        s = self.settings
        module = SRDGNModule(
            n_input,
            n_hidden=s.n_hidden,
            n_latent=s.n_latent,
            reconstruction_weight=s.reconstruction_weight,
            spatial_weight=s.spatial_weight,
            detection_weight=s.detection_weight,
        )
        module.set_mixture(torch.zeros(n_domains, s.n_latent), torch.zeros(n_domains))
        return module

    def _train_module(
        self, data: TrainingSet, prepared: Prepared, hardware: Hardware, progress: bool | None, rng: np.random.Generator
    ) -> Trained:
        schedule = self._schedule(self.settings.n_rounds, weight_decay=1e-4, gradient_clip=5)
        plan = SRDGNPlan(self.module, data, schedule, rng.spawn(1)[0], detects=prepared.reader.kind.is_expression)
        self.to_device(run(plan, hardware, progress))

        embedding = encode_units(self.module.encode, self.device, data.inputs, data.table, data.units)[1]
        centred = embedding - embedding.mean(axis=0)
        n_domains = len(self.module.mixture_biases)
        consensus = start_labels(self.settings.start, data.profiles, centred, n_domains, rng, warm=False)
        weights, biases = tied_gaussians(centred, consensus.labels).classifier()
        biases -= weights @ embedding.mean(axis=0)
        self.module.set_mixture(torch.from_numpy(weights).to(self.device), torch.from_numpy(biases).to(self.device))
        return Trained(consensus.votes, plan.history())
