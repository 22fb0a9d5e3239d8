"""Integrated gradients of a model's domains with respect to genes."""

from dataclasses import dataclass

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from stdyer._graph import with_self
from stdyer._prepare import Prepared
from stdyer._utils import Array, blocks

from ._base import DomainModel

_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Attribution:
    """Means over each domain's units; arrays are domains by the model's genes.

    `change` is the rise of each domain's output from the mean profile, to which its `scores` add up.
    """

    scores: Array
    z_scores: Array
    change: Array


def attribute(
    model: DomainModel, prepared: Prepared, members: list[Array], outputs: Array, n_steps: int
) -> Attribution:
    """Explain domain d at its units `members[d]`. `outputs[d]` marks the model's domains that make it up."""
    windows = [with_self(units, prepared.table[units]) for units in members]
    rows = np.unique(np.concatenate(windows).clip(0))
    genes = prepared.gene_inputs(rows)
    # The projection is linear, so the chain rule carries gradients from the factors to the genes exactly.
    weights = None if model.settings.reads_genes else prepared.preparation.projection.weights_for(prepared.reader)
    selector = torch.from_numpy(outputs[:, np.argsort(model._fit.order)]).to(model.device, torch.float32)

    def output(x: Tensor, mask: Tensor, domain: int) -> Tensor:
        return model.module.encode(x, mask)[0].softmax(dim=1) @ selector[domain]

    explainer = IntegratedGradients(output, multiply_by_inputs=False)
    scores, z_scores = np.zeros((2, len(members), genes.width))
    change = np.zeros(len(members))
    for domain, own in enumerate(windows):
        for block in blocks(len(own), max(1, _BLOCK_VALUES // (own.shape[1] * genes.width))):
            z = genes.rows(np.searchsorted(rows, own[block]))
            z[prepared.empty[own[block]]] = 0
            x = torch.from_numpy(z if weights is None else np.tensordot(z, weights, 1)).to(model.device)
            mask = torch.from_numpy(own[block] >= 0).to(model.device)
            gradients = explainer.attribute(
                x.requires_grad_(),
                additional_forward_args=(mask, domain),
                n_steps=n_steps,
                internal_batch_size=max(len(x), _BLOCK_VALUES // x[0].numel()),
            )
            slopes = gradients.detach().cpu().numpy().astype(np.float32)
            if weights is None:
                scores[domain] += np.einsum("usg,usg->g", z, slopes) / len(own)
            else:
                scores[domain] += (np.tensordot(z, slopes, ([0, 1], [0, 1])) * weights).sum(axis=1) / len(own)
            z_scores[domain] += z[:, 0].sum(axis=0) / len(own)
            with torch.no_grad():
                change[domain] += float((output(x, mask, domain) - output(0 * x, mask, domain)).sum()) / len(own)
    return Attribution(scores, z_scores, change)
