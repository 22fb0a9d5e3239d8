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
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Attribution:
    """Means over each group's units; `scores` is groups by the model's genes.

    `change` is the rise of each group's output from the other domains' profiles, to which its scores add up.
    `columns` says where each gene is in the data, or is -1. `domains` has the model's own choice for each unit.
    """

    columns: Array
    scores: Array
    change: Array
    domains: Array


def attribute(
    network: Network,
    features: Features,
    graph: Graph,
    outputs: Array,
    baselines: Array,
    members: list[Array],
    domains: Array,
    n_steps: int,
) -> Attribution:
    """Explain group g at its units `members[g]`. `domains[g]` marks the `outputs` that make it up.

    The units start in turn from the `baselines`, the z-scores, of the other domains. The mean of those would not do:
    it may lie in the group's own domain.
    """
    windows = [graph.windows(units) for units in members]
    rows = np.unique(np.concatenate(windows).clip(0))
    genes = features.genes(rows)
    baselines = (baselines * (features.reader.columns >= 0)).astype(np.float32)
    # The projection is linear, so the chain rule carries gradients from the factors to the genes exactly.
    weights = None if network.settings.reads_genes else features.projection.weights_for(features.reader)
    device = network.module.device
    selector = torch.from_numpy(domains).to(device, torch.float32)

    def probabilities(x: Tensor, mask: Tensor) -> Tensor:
        return network.module.encode(x, mask)[0][:, outputs].softmax(dim=1)

    def read(z: Array) -> Tensor:
        return torch.from_numpy(z if weights is None else np.tensordot(z, weights, 1)).to(device)

    explainer = IntegratedGradients(lambda x, mask, group: probabilities(x, mask) @ selector[group], False)
    scores, change, chosen = np.zeros((len(members), genes.width)), np.zeros(len(members)), []
    for group, own in enumerate(windows):
        others = baselines[~domains[group]] if not domains[group].all() else 0 * baselines
        for block in blocks(len(own), max(1, _BLOCK_VALUES // (own.shape[1] * genes.width))):
            z = genes.rows(np.searchsorted(rows, own[block]))
            z[features.empty[own[block]]] = 0
            start = others[np.arange(block.start, block.stop) % len(others), None]
            x, mask = read(z), torch.from_numpy(own[block] >= 0).to(device)
            origin = read(start).expand_as(x)
            with torch.no_grad():
                reached = probabilities(x, mask)
                rise = float(((reached - probabilities(origin, mask)) @ selector[group]).sum())
            # A network with sharp borders needs more steps, which shows in scores that do not add up.
            for steps in (n_steps, 4 * n_steps, 16 * n_steps):
                gradients = explainer.attribute(
                    x.clone().requires_grad_(),
                    origin,
                    additional_forward_args=(mask, group),
                    n_steps=steps,
                    internal_batch_size=max(len(x), _BLOCK_VALUES // x[0].numel()),
                )
                if abs(float((gradients.detach() * (x - origin)).sum()) - rise) <= _TOLERANCE * len(x):
                    break
            slopes = gradients.detach().cpu().numpy().astype(np.float32)
            z -= start
            if weights is None:
                scores[group] += np.einsum("usg,usg->g", z, slopes) / len(own)
            else:
                scores[group] += (np.tensordot(z, slopes, ([0, 1], [0, 1])) * weights).sum(axis=1) / len(own)
            change[group] += rise / len(own)
            chosen.append(reached.argmax(dim=1).cpu().numpy())
    return Attribution(features.reader.columns, scores, change, np.concatenate(chosen))
