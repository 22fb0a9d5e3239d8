"""The spatially regularised graph-attention autoencoder."""

from typing import Self

import torch
from scvi.module.base import LossOutput
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional

from stdyer._settings import SRDGNSettings

from ._base import DomainModule, attention_weights, floored, hidden_layers


class SRDGNModule(DomainModule):
    """The network of :class:`stdyer.model.SRDGN`.

    Parameters
    ----------
    n_input
        Genes of each unit.
    n_domains
        Components of the mixture on the embedding.
    n_hidden, n_latent
        Sizes of the hidden layers and of the embedding.
    reconstruction_weight, spatial_weight, detection_weight
        Weights of the three losses.
    """

    def __init__(
        self,
        n_input: int,
        n_domains: int = 1,
        *,
        n_hidden: int = 512,
        n_latent: int = 30,
        reconstruction_weight: float = 50,
        spatial_weight: float = 50,
        detection_weight: float = 1,
    ) -> None:
        super().__init__()
        self.loss_weights = {
            "reconstruction": reconstruction_weight,
            "spatial": spatial_weight,
            "detection": detection_weight,
        }
        self.value = nn.Linear(n_input, n_hidden)
        self.scorer = nn.Linear(n_hidden, 2, bias=False)
        self.latent_head = nn.Linear(n_hidden, n_latent)
        self.decoder = nn.Sequential(*hidden_layers([n_latent, n_hidden]), nn.Linear(n_hidden, n_input))
        self.detection_slope = nn.Parameter(torch.ones(n_input))
        self.detection_bias = nn.Parameter(torch.zeros(n_input))
        self.set_mixture(torch.zeros(n_domains, n_latent), torch.zeros(n_domains))

    @classmethod
    def from_settings(cls, n_input: int, n_domains: int, settings: SRDGNSettings, n_nearest: int) -> Self:
        """The untrained network that a model's `settings` describe."""
        return cls(
            n_input,
            n_domains,
            n_hidden=settings.n_hidden,
            n_latent=settings.n_latent,
            reconstruction_weight=settings.reconstruction_weight,
            spatial_weight=settings.spatial_weight,
            detection_weight=settings.detection_weight,
        )

    def set_mixture(self, weights: Tensor, biases: Tensor) -> None:
        """Install the linear log-posterior of a mixture on the embedding."""
        self.register_buffer("mixture_weights", weights)
        self.register_buffer("mixture_biases", biases)

    def inference(self, x: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """The embedding."""
        # Scores and values are linear in the genes, so windows are pooled before the wide layer, not after it.
        source, target = self.scorer.weight @ self.value.weight
        scores = torch.sigmoid(x @ source + (x[:, 0] @ target)[:, None])
        pooled = torch.bmm(attention_weights(scores, mask)[:, None], x)[:, 0]
        return {"z": self.latent_head(functional.elu(self.value(pooled)))}

    def encode(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture's logits, and the embedding."""
        z = self.inference(x, mask)["z"]
        return floored(functional.linear(z, self.mixture_weights, self.mixture_biases)), z

    def reconstruct(self, x: Tensor, mask: Tensor) -> Tensor:
        """The decoded genes."""
        return self.generative(self.inference(x, mask)["z"])["genes"]

    def elbo(self, x: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        """The encoder draws nothing and has no prior, which leaves the Gaussian likelihood behind the squared error."""
        return Normal(self.reconstruct(x, mask), 1).log_prob(x[:, 0]).sum(dim=1)

    def generative(self, z: Tensor) -> dict[str, Tensor]:
        """The reconstructed genes, and the logits of their being detected."""
        genes = self.decoder(z)
        return {"genes": genes, "detection": genes * self.detection_slope + self.detection_bias}

    def loss(
        self, tensors: dict[str, Tensor], inference_outputs: dict[str, Tensor], generative_outputs: dict[str, Tensor]
    ) -> LossOutput:
        """The weighted sum of the three losses. Without `detected` in `tensors`, the last is left out."""
        terms = {
            "reconstruction": functional.mse_loss(generative_outputs["genes"], tensors["x"][:, 0]),
            "spatial": spatial_loss(inference_outputs["z"], tensors["position"], tensors["section"]),
        }
        if "detected" in tensors:
            terms["detection"] = functional.binary_cross_entropy_with_logits(
                generative_outputs["detection"], tensors["detected"].float()
            )
        loss = sum(self.loss_weights[name] * term for name, term in terms.items())
        return LossOutput(loss=loss, extra_metrics=terms, n_obs_minibatch=len(tensors["x"]))


def spatial_loss(z: Tensor, positions: Tensor, sections: Tensor) -> Tensor:
    """The mean of latent closeness times spatial distance, over the batch's pairs within a section.

    `positions` are in units of their section's diameter.
    """
    paired = (sections[:, None] == sections).fill_diagonal_(False)
    latent = torch.cdist(z, z)
    closeness = 1 - latent / latent.max().clamp(min=1e-12)
    return (closeness * torch.cdist(positions, positions) * paired).sum() / paired.sum().clamp(min=1)
