"""The Gaussian-mixture VAE with an attention encoder."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from scvi.module.base import LossOutput
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from stdyer._graph import GraphConfig
from stdyer._settings import StDyerSettings

from ._base import DomainModule, attention_weights, floored, hidden_layers


class StDyerModule(DomainModule):
    """The network of :class:`stdyer.model.StDyer`.

    Parameters
    ----------
    n_input
        Features of each unit.
    n_domains
        Components of the mixture.
    encoder_layers
        Sizes of the layers that each unit passes before the attention. The decoder mirrors them.
    n_hidden
        Size of the attention's queries, keys and values.
    n_latent
        Size of the embedding.
    attention
        Whether to weigh the neighbours; otherwise they are averaged.
    n_nearest
        The plain mean of the unit and this many nearest neighbours is read too, which keeps fine structures sharp.
    neighbor_weight
        The share of the loss that comes from reconstructing neighbours.
    """

    def __init__(
        self,
        n_input: int,
        n_domains: int,
        *,
        encoder_layers: Sequence[int] = (),
        n_hidden: int = 64,
        n_latent: int = 16,
        attention: bool = True,
        n_nearest: int = min(GraphConfig.sizes),
        neighbor_weight: float = 0.5,
    ) -> None:
        super().__init__()
        self.attention = attention
        self.n_nearest = n_nearest
        self.neighbor_weight = neighbor_weight
        sizes = [n_input, *encoder_layers]
        n_pooled = sizes[-1] * (2 if n_nearest else 1)
        self.encoder = hidden_layers(sizes)
        self.query = nn.Linear(sizes[-1], n_hidden)
        self.key = nn.Linear(sizes[-1], n_hidden, bias=False)
        self.own_bonus = nn.Parameter(torch.zeros(1))
        self.value = hidden_layers([n_pooled + sizes[-1], n_hidden])
        self.domain_head = nn.Linear(n_pooled + n_hidden, n_domains)
        self.latent_head = nn.Linear(n_pooled + n_hidden, 2 * n_latent)
        self.latent_shift = nn.Parameter(torch.zeros(n_domains, 2 * n_latent))
        decoder_sizes = [n_latent, *(reversed(encoder_layers) if encoder_layers else [n_hidden])]
        self.decoder = nn.Sequential(*hidden_layers(decoder_sizes), nn.Linear(decoder_sizes[-1], 2 * n_input))
        self.prior_mean = nn.Parameter(torch.zeros(n_domains, n_latent))
        self.prior_log_std = nn.Parameter(torch.zeros(n_domains, n_latent))
        self.register_buffer("domain_prior", torch.full((n_domains,), 1 / n_domains))
        # Attention starts as a plain mean.
        nn.init.zeros_(self.query.weight)
        nn.init.zeros_(self.query.bias)

    @classmethod
    def from_settings(cls, n_input: int, n_domains: int, settings: StDyerSettings, n_nearest: int) -> Self:
        """The untrained network that a model's `settings` describe."""
        return cls(
            n_input,
            n_domains,
            encoder_layers=settings.encoder_layers,
            n_hidden=settings.n_hidden,
            n_latent=settings.n_latent,
            attention=settings.attention,
            n_nearest=n_nearest if settings.fine_pooling else 0,
            neighbor_weight=settings.neighbor_weight,
        )

    def pool(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled features of each window, and its own unit's features."""
        features = self.encoder(x)
        own = features[:, 0]
        scores = features.new_zeros(mask.shape)
        if self.attention:
            # Keys and values are linear, so they are applied once for each window and not once for each edge.
            probe = self.query(own) @ self.key.weight / math.sqrt(self.key.out_features)
            scores = torch.bmm(probe[:, None], features.mT)[:, 0]
            scores = scores + nn.functional.pad(self.own_bonus, (0, mask.shape[1] - 1))
        weights = attention_weights(scores, mask)[:, None]
        if self.n_nearest:
            nearest = mask & (torch.arange(mask.shape[1], device=mask.device) <= self.n_nearest)
            weights = torch.cat([weights, (nearest / nearest.sum(dim=1, keepdim=True))[:, None]], dim=1)
        return torch.bmm(weights, features).flatten(1), own

    def _context(self, x: Tensor, mask: Tensor) -> Tensor:
        pooled, own = self.pool(x, mask)
        return torch.cat([pooled, self.value(torch.cat([pooled, own], dim=1))], dim=1)

    def encode(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of q(y), and the mean of q(z)."""
        context = self._context(x, mask)
        logits = floored(self.domain_head(context))
        latent = self.latent_head(context) + logits.softmax(dim=1) @ self.latent_shift
        return logits, latent.chunk(2, dim=1)[0]

    def reconstruct(self, x: Tensor, mask: Tensor) -> Tensor:
        """The mean of p(x|z) at the mean of q(z)."""
        return self.generative(self.encode(x, mask)[1])["px"].loc

    def elbo(self, x: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        """Each unit's evidence lower bound, from one draw of standard normal `noise`."""
        own = x[:, 0]
        # A unit that is its own only neighbour leaves the self loss.
        targets = {"target_count": x.new_ones(len(x)), "target_sum": own, "target_squares": own**2}
        output = self({"x": x, "mask": mask, "noise": noise} | targets)[2]
        return -torch.stack([*output.reconstruction_loss.values(), *output.kl_local.values()]).sum(dim=0)

    def _get_inference_input(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return super()._get_inference_input(tensors) | {"noise": tensors["noise"]}

    def inference(self, x: Tensor, mask: Tensor, noise: Tensor) -> dict[str, Any]:
        """q(y), and q(z|y) with one draw for each unit and component. The caller supplies standard normal `noise`."""
        context = self._context(x, mask)
        mean, log_std = (self.latent_head(context)[:, None] + self.latent_shift).chunk(2, dim=2)
        qz = Normal(mean, _std(log_std - 1), validate_args=False)
        log_qy = floored(self.domain_head(context)).log_softmax(dim=1)
        return {"log_qy": log_qy, "qz": qz, "z": mean + qz.scale * noise[:, None]}

    def generative(self, z: Tensor) -> dict[str, Normal]:
        """p(x|z) and p(z|y)."""
        mean, log_std = self.decoder(z).chunk(2, dim=-1)
        return {
            "px": Normal(mean, _std(log_std), validate_args=False),
            "pz": Normal(self.prior_mean, _std(self.prior_log_std), validate_args=False),
        }

    def loss(
        self,
        tensors: dict[str, Tensor],
        inference_outputs: dict[str, Any],
        generative_outputs: dict[str, Normal],
        kl_weight: float = 1.0,
    ) -> LossOutput:
        """The self and neighbour losses, with each edge's term booked to the unit whose latent it decodes.

        `tensors` holds the weighted count, sum and sum of squares of the units that have this one as a neighbour.
        """
        own = tensors["x"][:, 0]
        share = self.neighbor_weight
        count = (1 - share) + share * tensors["target_count"]
        total = ((1 - share) * own + share * tensors["target_sum"])[:, None]
        squares = ((1 - share) * own**2 + share * tensors["target_squares"])[:, None]

        px, log_qy = generative_outputs["px"], inference_outputs["log_qy"]
        qy = log_qy.exp()
        errors = squares + px.loc * (count[:, None, None] * px.loc - 2 * total)
        log_norm = px.scale.log().sum(dim=2) + 0.5 * own.shape[1] * math.log(2 * math.pi)
        reconstruction = (qy * (0.5 * (errors / px.scale**2).sum(dim=2) + count[:, None] * log_norm)).sum(dim=1)
        kl_z = count * (qy * kl_divergence(inference_outputs["qz"], generative_outputs["pz"]).sum(dim=2)).sum(dim=1)
        kl_y = count * (qy * (log_qy - self.domain_prior.log())).sum(dim=1)
        return LossOutput(
            loss=(reconstruction + kl_weight * kl_z + kl_y).mean(),
            reconstruction_loss=reconstruction,
            kl_local={"kl_z": kl_z, "kl_y": kl_y},
        )


def _std(log_std: Tensor) -> Tensor:
    """Bounded, so that a constant feature cannot drive the likelihood to infinity."""
    return log_std.clamp(-4, 4).exp()
