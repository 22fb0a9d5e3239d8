"""Integrated gradients of a model's domains with respect to genes."""

from dataclasses import dataclass

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from stdyer._features import Features
from stdyer._graph import Graph
from stdyer._utils import Array, blocks

from ._base import Network

_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Attribution:
    """Means over each domain's units; arrays are domains by the model's genes.

    `change` is the rise of each domain's output from the mean profile, to which its `scores` add up. `columns` says
    where each gene is in the data, or is -1.
    """

    columns: Array
    scores: Array
    z_scores: Array
    change: Array


def attribute(
    network: Network,
    features: Features,
    graph: Graph,
    members: list[Array],
    outputs: Array,
    domains: Array,
    n_steps: int,
) -> Attribution:
    """Explain group g at its units `members[g]`. `domains[g]` marks the `outputs` that make it up."""
    windows = [graph.windows(units) for units in members]
    rows = np.unique(np.concatenate(windows).clip(0))
    genes = features.genes(rows)
    # The projection is linear, so the chain rule carries gradients from the factors to the genes exactly.
    weights = None if network.settings.reads_genes else features.projection.weights_for(features.reader)
    selector = torch.from_numpy(domains).to(network.module.device, torch.float32)

    def output(x: Tensor, mask: Tensor, domain: int) -> Tensor:
        return network.module.encode(x, mask)[0][:, outputs].softmax(dim=1) @ selector[domain]

    explainer = IntegratedGradients(output, multiply_by_inputs=False)
    scores, z_scores = np.zeros((2, len(members), genes.width))
    change = np.zeros(len(members))
    for domain, own in enumerate(windows):
        for block in blocks(len(own), max(1, _BLOCK_VALUES // (own.shape[1] * genes.width))):
            z = genes.rows(np.searchsorted(rows, own[block]))
            z[features.empty[own[block]]] = 0
            x = torch.from_numpy(z if weights is None else np.tensordot(z, weights, 1)).to(network.module.device)
            mask = torch.from_numpy(own[block] >= 0).to(network.module.device)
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
    return Attribution(features.reader.columns, scores, z_scores, change)
