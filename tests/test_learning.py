"""What only a trained network can do. The same fit with `learning_rate=0` is the control, and must fail."""

import numpy as np
import pytest

import stdyer as st
from stdyer._input import Source, read_tissue
from stdyer._networks import StDyerNetwork
from stdyer._partition import Partition
from stdyer._preparation import prepare
from stdyer.train._data import TrainingSet
from stdyer.train._runner import Runner


@pytest.fixture(scope="module", params=[(kind, seed) for kind in ("StDyer", "SRDGN") for seed in range(3)], ids=str)
def models(request):
    kind, seed = getattr(st.model, request.param[0]), request.param[1]
    adata = st.datasets.simulate(900, 4, n_genes=80, rng=seed)
    kind.setup_anndata(adata)
    pair = kind(adata, 4, rng=seed), kind(adata, 4, rng=seed, learning_rate=0, steps_per_round=1)
    for model in pair:
        model.train()
    return pair


def test_the_reconstruction_follows_the_planted_markers(models):
    def correlation(model):
        markers = model.adata.var["marker_of"].dropna()
        denoised = model.get_normalized_expression(gene_list=list(markers.index))
        inside = model.adata.obs["truth"].to_numpy()[:, None] == markers.to_numpy()
        return np.corrcoef((denoised - denoised.mean()).to_numpy().ravel(), (inside - inside.mean(0)).ravel())[0, 1]

    trained, control = map(correlation, models)
    assert trained > 0.8 > 0.5 > control


def test_the_elbo_rises(models):
    trained, control = models
    assert trained.get_elbo() > control.get_elbo() + 3


@pytest.mark.parametrize("seed", range(3))
def test_the_network_learns_labels_that_no_linear_rule_gives(seed):
    """Each domain joins two opposite kinds of tissue, so the linear classifier that q(y) starts as is at a loss."""
    adata = st.datasets.simulate(900, 4, n_genes=40, rng=seed)
    kinds = adata.obs["truth"].cat.codes.to_numpy()
    rng = np.random.default_rng(seed)
    adata.obsm["xor"] = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])[kinds] + rng.normal(0, 0.3, (900, 2))
    taught = np.eye(2, dtype=np.float32)[kinds % 2]

    def accuracy(**options):
        settings = st.model.StDyerSettings(**options)
        prepared = prepare(read_tissue(adata, Source(use_rep="xor")), settings, rng)
        inputs, graph = prepared.features.inputs(settings), prepared.graph
        network = StDyerNetwork(settings)
        network.build(2, 2, 4, seed)
        data = TrainingSet(inputs, graph.neighbors, graph.layout, prepared.units, prepared.candidates)
        network.fit(data, Partition(taught, taught), Runner("cpu"), rng)
        return (network.predict(inputs, graph, np.arange(2))[0].argmax(axis=1) == kinds % 2).mean()

    assert accuracy() > 0.93 > 0.8 > accuracy(learning_rate=0, steps_per_round=1)
