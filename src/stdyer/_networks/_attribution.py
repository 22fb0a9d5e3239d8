"""Integrated gradients of a model's domains with respect to genes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stdyer._features import Features
from stdyer._graph import Graph
from stdyer._tree import Tree
from stdyer._utils import Array, blocks

from ._base import Network

_BLOCK_VALUES = 2**22
_TOLERANCE = 0.01
_N_STRETCHES = 16
# A probability this close to 0 or 1 has no gradient to speak of.
_SATURATED = 2e-4


@dataclass(frozen=True)
class Attribution:
    """Means over each group's units; `scores` is groups by the model's genes.

    `change` is the rise of each group's output from the other domains' profiles, to which its scores add up.
    `nodes` has the model's own choice for each unit.
    """

    scores: Array
    change: Array
    nodes: Array


@dataclass(frozen=True)
class Explainer:
    """Explains a cut of the `tree` on one tissue. Below the fitted domains, it needs the `inner` profiles."""

    network: Network
    outputs: Array
    tree: Tree
    graph: Graph
    features: Features
    inner: Array | None

    def attribute(self, members: list[Array], nodes: Array, n_steps: int) -> Attribution:
        """Explain group g at its units `members[g]`. `nodes[g]` marks the nodes that make it up.

        The units start in turn from the mean profiles of the other nodes. The mean of those would not do: it may lie
        in the group's own domain.
        """
        features, n_nodes = self.features, nodes.shape[1]
        windows = [self.graph.windows(units) for units in members]
        rows = np.unique(np.concatenate(windows).clip(0))
        genes = features.genes(rows)
        means = self.tree.pooled(self.tree.means, n_nodes).astype(np.float32)
        scores, change, chosen = np.zeros((len(members), genes.width)), np.zeros(len(members)), []
        for group, own in enumerate(windows):
            others = means[~nodes[group]] if not nodes[group].all() else 0 * means
            for block in blocks(len(own), max(1, _BLOCK_VALUES // (own.shape[1] * genes.width))):
                z = genes.rows(np.searchsorted(rows, own[block]))
                z[features.empty[own[block]]] = 0
                start = others[np.arange(block.start, block.stop) % len(others)]
                found = self._explain(z, own[block], start, nodes[group], n_steps)
                scores[group] += found.scores / len(own)
                change[group] += found.change / len(own)
                chosen.append(found.nodes)
        return Attribution(scores, change, np.concatenate(chosen))

    def _explain(self, z: Array, windows: Array, start: Array, selected: Array, n_steps: int) -> Attribution:
        """The sums over some `windows`, whose genes are `z`, on the way from the factors `start`."""
        features, device = self.features, self.network.module.device
        patterns = features.projection.patterns * (features.reader.columns >= 0)[:, None]
        weights, reads_genes = features.projection.weights_for(features.reader), self.network.settings.reads_genes
        if self.graph.sides is not None and not reads_genes:  # The network saw no spill from islands.
            z += (features.factors[windows] - z @ weights) @ patterns.T
        origin = (start @ patterns.T)[:, None]
        # Wide and inner profiles are means over more genes than a window holds, and so are followed as factors.
        wide = np.empty((*windows.shape, 0), np.float32) if features.wide is None else features.wide.at(windows)
        inner = start if self.inner is None else self.inner[windows[:, 0]]
        ends = [values if reads_genes else np.tensordot(values, weights, 1) for values in (z, origin)]
        reached, left = (
            tuple(
                torch.from_numpy(np.broadcast_to(a, like.shape).copy()).to(device)
                for a, like in zip(arrays, (ends[0], wide, inner), strict=True)
            )
            for arrays in ((ends[0], wide, inner), (ends[1], start[:, None, : wide.shape[2]], start))
        )
        mask = torch.from_numpy(windows >= 0).to(device)
        probabilities = partial(self._probabilities, len(selected))
        selector = torch.from_numpy(selected).to(device, torch.float32)
        with torch.no_grad():
            final = probabilities(mask, *reached)
        gradients, rise = _integrate(lambda *x: probabilities(x[-1], *x[:-1]) @ selector, left, reached, mask, n_steps)

        slopes, wide_slopes, inner_slopes = (g.cpu().numpy().astype(np.float32) for g in gradients)
        # The projection is linear, so the chain rule carries gradients from the factors to the genes exactly.
        z -= origin
        moved = (inner - start).T @ inner_slopes
        if wide.size:
            moved += np.tensordot(wide - start[:, None], wide_slopes, ([0, 1], [0, 1]))
        scores = (patterns @ moved * weights).sum(axis=1)
        if reads_genes:
            scores += np.einsum("usg,usg->g", z, slopes)
        else:
            scores += (np.tensordot(z, slopes, ([0, 1], [0, 1])) * weights).sum(axis=1)
        return Attribution(scores, np.array(rise), final.argmax(dim=1).cpu().numpy())

    def _probabilities(self, n_nodes: int, mask: Tensor, x: Tensor, wide: Tensor, inner: Tensor) -> Tensor:
        """Units by the nodes of a cut."""
        tree, n_fitted = self.tree, self.tree.n_fitted
        logits = self.network.module.encode(torch.cat([x, wide], dim=2), mask)[0]
        masses = list(logits[:, self.outputs[tree.domains[:n_fitted]]].softmax(dim=1).T)
        for node in range(n_fitted - 1, n_nodes - 1, -1):
            masses[tree.parents[node]] = masses[tree.parents[node]] + masses.pop()
        odds = torch.sigmoid(inner @ inner.new_tensor(tree.weights.T) + inner.new_tensor(tree.biases))
        for node in range(n_fitted, n_nodes):
            masses.append(masses[tree.parents[node]] * odds[:, node])
            masses[tree.parents[node]] = masses[tree.parents[node]] - masses[node]
        # The empty sum keeps `inner` in the graph above the fitted domains too.
        return torch.stack(masses, dim=1) + odds[:, :0].sum()


def _integrate(
    probability: Callable[..., Tensor],
    left: tuple[Tensor, ...],
    reached: tuple[Tensor, ...],
    mask: Tensor,
    n_steps: int,
) -> tuple[list[Tensor], float]:
    """Each unit's mean gradients on the straight way between two inputs, and the rise of all their probabilities.

    A sharp border takes up little of the way, so the steps are spent only where the probability is not saturated.
    """
    from captum.attr import IntegratedGradients  # A fit need not wait for it.

    def by_unit(shares: Tensor, like: Tensor) -> Tensor:
        return shares.reshape(-1, *[1] * (like.ndim - 1))

    def at(shares: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.lerp(a, b, by_unit(shares, a)) for a, b in zip(left, reached, strict=True))

    marks = torch.linspace(0, 1, _N_STRETCHES + 1, device=mask.device)
    with torch.no_grad():
        values = torch.stack([probability(*at(mark), mask) for mark in marks])
    rise = float((values[-1] - values[0]).sum())
    low, high = values < _SATURATED, values > 1 - _SATURATED
    changing = ~(low[:-1] & low[1:] | high[:-1] & high[1:])
    last = torch.where(changing, marks[1:, None], 0).amax(dim=0)
    first = torch.where(changing, marks[:-1, None], last).amin(dim=0)
    # Scores that do not add up show that a border is sharper still.
    for steps in (n_steps, 4 * n_steps, 16 * n_steps):
        found = IntegratedGradients(probability, multiply_by_inputs=False).attribute(
            tuple(tensor.requires_grad_() for tensor in at(last)),
            at(first),
            additional_forward_args=(mask,),
            n_steps=steps,
            internal_batch_size=max(len(mask), _BLOCK_VALUES // 4 // reached[0][0].numel()),
        )
        gradients = [mean.detach() * by_unit(last - first, mean) for mean in found]
        total = sum(float((mean * (b - a)).sum()) for mean, a, b in zip(gradients, left, reached, strict=True))
        if abs(total - rise) <= _TOLERANCE * len(mask):
            break
    return gradients, rise
