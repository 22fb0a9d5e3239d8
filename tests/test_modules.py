import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from torch.distributions import Categorical, Normal, kl_divergence

import stdyer as st
from stdyer._input import Layout, Source, read_tissue
from stdyer._preparation import prepare
from stdyer.module._base import floored
from stdyer.module._srdgn import spatial_loss
from stdyer.train import SRDGNPlan, StDyerPlan
from stdyer.train._data import TrainingSet
from stdyer.train._srdgn import unit_positions


def training_set(**settings):
    adata = st.datasets.simulate(60, 3, n_genes=20)
    adata.obsm["spatial"][0] = 1e4  # A unit with no edges.
    settings = st.model.StDyerSettings(n_neighbors=5, **settings)
    prepared = prepare(read_tissue(adata, Source()), settings, np.random.default_rng(0))
    graph = prepared.graph
    return TrainingSet(
        prepared.features.inputs(settings), graph.neighbors, graph.layout, prepared.units, prepared.candidates
    )


def batch(plan, positions):
    return {name: torch.as_tensor(value) for name, value in plan.make_batch(positions).items()}


def scrambled(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    return module


@pytest.mark.parametrize("features", ["factors", "genes"])
@pytest.mark.parametrize("rewired", [False, True])
@torch.no_grad()
def test_batch_losses_add_up_to_the_literal_sum_over_edges(features, rewired):
    data = training_set(features=features)
    module = scrambled(st.module.StDyerModule(data.inputs.width, 3, n_latent=4, n_nearest=4))
    module.domain_prior.copy_(torch.tensor([0.5, 0.3, 0.2]))
    plan = StDyerPlan(module, data, st.model.StDyerSettings(rewire_encoder=True), range(1), np.random.default_rng(0))
    graph = data.neighbors
    if rewired:
        graph = np.random.default_rng(0).integers(-1, 60, graph.shape).astype(np.int32)
        plan.use_graph(data.neighbors, graph)
    batches = [batch(plan, positions) for positions in np.array_split(np.arange(60), 7)]
    regrouped = sum(module(part)[2].loss * len(part["x"]) for part in batches)

    whole = {name: torch.cat([part[name] for part in batches]) for name in batches[0]}
    posterior, generated, _ = module(whole)
    x, px, qy = whole["x"][:, 0], generated["px"], posterior["log_qy"].exp()
    kl_z = kl_divergence(posterior["qz"], generated["pz"]).sum(dim=2)
    kl_y = kl_divergence(Categorical(qy), Categorical(module.domain_prior))

    def term(target, source):
        return (
            qy[source] @ (kl_z[source] - Normal(px.loc[source], px.scale[source]).log_prob(x[target]).sum(1))
            + kl_y[source]
        )

    literal = 0
    for unit, row in enumerate(graph):
        neighbors = row[row >= 0]
        literal += (term(unit, unit) + sum(term(unit, other) / len(neighbors) for other in neighbors)) / 2
    assert float(regrouped) == pytest.approx(float(literal), rel=1e-5)


@torch.no_grad()
def test_attention_equals_queries_keys_and_values_on_each_edge():
    module = scrambled(st.module.StDyerModule(6, 3, encoder_layers=(8,), n_hidden=5, n_nearest=0))
    x = 5 * torch.randn(4, 7, 6, generator=torch.Generator().manual_seed(1))
    mask = torch.arange(7) < torch.tensor([[7], [4], [2], [1]])
    for window, filled, pooled in zip(x, mask, module.pool(x, mask)[0], strict=True):
        features = module.encoder(window[filled])
        scores = module.key(features) @ module.query(features[0]) / 5**0.5
        scores[0] += module.own_bonus[0]
        torch.testing.assert_close(pooled, scores.softmax(0) @ features)


def test_hopeless_domains_keep_a_normal_probability_and_can_still_be_taught():
    logits = torch.tensor([[0.0, -2, -95]], requires_grad=True)
    probabilities = floored(logits).softmax(dim=1)
    torch.testing.assert_close(probabilities, logits.softmax(dim=1))
    assert probabilities.min() ** 2 > torch.finfo().tiny
    (-probabilities[0, 2].log()).backward()
    torch.testing.assert_close(logits.grad, probabilities.detach() - torch.tensor([0, 0, 1]))


@pytest.mark.parametrize("term", ["reconstruction", "spatial", "detection"])
def test_each_srdgn_loss_trains_the_encoder(term):
    data = training_set(features="genes")
    module = scrambled(st.module.SRDGNModule(data.inputs.width, n_hidden=16))
    plan = SRDGNPlan(module, data, st.model.SRDGNSettings(), range(1), np.random.default_rng(0))
    plan.loss_terms(batch(plan, np.arange(60)))[term].backward()
    assert module.value.weight.grad.abs().max() > 1e-6


def test_the_sampled_spatial_loss_agrees_with_all_pairs():
    rng = np.random.default_rng(0)
    points = rng.random((1000, 2)) * [300, 100]
    z = np.tanh(points @ rng.normal(0, 0.01, (2, 8))).astype(np.float32)
    expected = np.mean((1 - pdist(z) / pdist(z).max()) * pdist(points) / pdist(points).max())
    positions = torch.from_numpy(unit_positions(Layout(points, np.zeros(1000, int), ["all"])))

    def loss(rows):
        return float(spatial_loss(torch.from_numpy(z)[rows], positions[rows], torch.zeros(len(rows))))

    assert loss(np.arange(1000)) == pytest.approx(expected, rel=1e-3)
    assert np.mean([loss(rng.choice(1000, 256, replace=False)) for _ in range(30)]) == pytest.approx(expected, rel=0.05)


def test_the_spatial_loss_ignores_pairs_across_sections():
    z, positions = torch.rand(2, 40, 2, generator=torch.Generator().manual_seed(0))
    sections = torch.arange(40) % 2
    moved = positions + 100 * sections[:, None]
    torch.testing.assert_close(
        spatial_loss(z, positions.double(), sections), spatial_loss(z, moved.double(), sections), rtol=1e-4, atol=0
    )
