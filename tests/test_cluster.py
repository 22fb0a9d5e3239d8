import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import ari, best_f1, domains
from hypothesis import given
from hypothesis import strategies as strategy
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_info, threadpool_limits

import stdyer as st
from stdyer._features import FeatureConfig, Kinds, fit_genes, recognise
from stdyer._graph import Graph, Space
from stdyer._input import Layout, Source, read_matrix, read_tissue
from stdyer._mixture import fit_mixture, hard_labels, kmeans, merge_clusters, softmax_columns
from stdyer._partition import _consensus
from stdyer._preparation import prepare
from stdyer._refine import RefineConfig, refine
from stdyer._utils import blocks, own_threads, put_rows, slice_rows


def test_genes_are_scaled_as_scanpy_scales_them(adata):
    matrix = read_matrix(adata, None, None)
    survey = matrix.survey(np.arange(adata.n_obs))
    kind = recognise(matrix, survey)
    reader = fit_genes(matrix, survey.rows, kind, 3000, FeatureConfig()).reader(matrix, Kinds([kind]), FeatureConfig())
    sc.pp.normalize_total(adata)
    expected = sc.pp.scale(np.log1p(adata.X.toarray()), max_value=10)
    np.testing.assert_allclose(
        reader(survey.rows, slice(None)).toarray() - reader.centre, expected[:, reader.columns], atol=1e-2
    )


def test_the_mixture_equals_scikit_learns():
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(900, 4)) + 3 * np.eye(4)[rng.integers(3, size=900)]).astype(np.float32)
    ours = kmeans(points, 3, rng)
    for _ in range(200):  # One call would stop as soon as the labels hardly move.
        ours = fit_mixture(points, ours, 3, shrinkage=0, n_steps=1)
    means = ours.T @ points / ours.sum(axis=0)[:, None]
    theirs = GaussianMixture(3, covariance_type="tied", tol=1e-8, max_iter=500, means_init=means + 0.2, random_state=0)
    np.testing.assert_allclose(ours, theirs.fit(points.astype(float)).predict_proba(points), atol=5e-3)


def test_merging_equals_wards_linkage():
    points = np.random.default_rng(0).normal(size=(40, 3))
    assert ari(fcluster(linkage(points, "ward"), 5, "maxclust"), merge_clusters(points, np.arange(40), 5)) == 1


@pytest.mark.parametrize("method", ["vote", "mlp"])
def test_refinement_removes_strays_and_keeps_every_domain(method):
    points = np.random.default_rng(0).random((500, 2))
    truth = (points[:, 0] > 0.5).astype(int)
    noisy = truth.copy()
    noisy[::25] = 1 - noisy[::25]
    noisy[1] = 2
    layout = Layout(points, np.zeros(500, int), ["all"])
    graph, sure = Graph(Space(layout, 18, 3).table(), layout), np.eye(3, dtype=np.float32)[noisy]
    refined = refine(method, 0.7 * sure + 0.1, graph, RefineConfig()).argmax(axis=1)
    assert (refined != truth)[::25].sum() <= 3
    alone = (noisy[graph.neighbors[::25, :6]] == truth[::25, None]).all(axis=1)
    assert (refine(method, sure, graph, RefineConfig()).argmax(axis=1) == truth)[::25][alone].all()
    assert set(refined) == {0, 1, 2}


@pytest.mark.parametrize(("n_units", "n_domains"), [(1500, 3), (3000, 8), (6000, 20)])
def test_the_number_of_domains_is_found(n_units, n_domains):
    adata = st.datasets.simulate(n_units, n_domains, pattern="blobs", rng=1)
    assert abs(len(set(domains(adata, None))) - n_domains) <= 1
    evidence = adata.uns["domain"]["n_domains_evidence"]
    assert evidence["n_domains"][evidence["score"].idxmax()] == adata.obs["domain"].nunique()
    assert st.pl.n_domains(adata).lines[0].get_ydata() == pytest.approx(evidence["explained_variance"].to_numpy())


@pytest.mark.parametrize(
    "options",
    [
        {"n_domains": 5, "rare_share": 0.01},
        {"n_domains": 5, "rare_share": 0.05, "rare_pieces": 25},
        {"n_units": 2500, "n_domains": 16},
    ],
    ids=["small", "scattered", "thin"],
)
def test_fine_domains_survive(options):
    adata = st.datasets.simulate(**options)
    st.tl.spatial_domains(adata, options["n_domains"])
    truth = adata.obs["truth"]
    assert min(best_f1(truth == name, adata.obs["domain"]) for name in truth.cat.categories) > 0.65


@pytest.mark.parametrize(("n_units", "n_domains"), [(1200, 13), (2500, 60)])
def test_as_many_domains_are_returned_as_were_asked_for(n_units, n_domains):
    sizes = np.bincount(domains(st.datasets.simulate(n_units, 3, units="spots"), n_domains))
    assert len(sizes) == n_domains
    assert sizes.min() > 0
    assert (np.diff(sizes) <= 0).all()


def test_domains_that_get_no_unit_are_not_invented():
    adata = st.datasets.simulate(200, 3, units="spots")
    adata.obsm["two kinds"] = np.eye(2)[(adata.obs["truth"] == "D0").to_numpy(int)]
    with pytest.warns(UserWarning, match=r"only \d+ of the 60 domains"):
        labels = domains(adata, 60, use_rep="two kinds")
    assert len(set(labels)) == len(adata.obs["domain"].cat.categories) == adata.obsm["domain_probabilities"].shape[1]
    st.tl.transfer_domains(adata, adata, key_added="again")
    assert list(adata.obs["again"]) == list(adata.obs["domain"])


@given(strategy.integers(0, 10**6), strategy.integers(1, 40), strategy.integers(1, 7))
def test_quick_array_helpers_agree_with_numpy(seed, n_rows, n_columns):
    rng = np.random.default_rng(seed)
    values = rng.integers(3, size=(n_rows, n_columns)).astype(np.float32)  # With many ties and zeros.
    np.testing.assert_array_equal(hard_labels(values), values.argmax(axis=1))
    np.testing.assert_allclose(softmax_columns(values.copy()), softmax(values, axis=0), rtol=1e-5)
    for block in blocks(n_rows, 6):
        np.testing.assert_array_equal(slice_rows(sp.csr_array(values), block).toarray(), values[block])
    order, table = rng.permutation(n_rows), np.zeros_like(values)
    put_rows(table, order, np.asfortranarray(values, np.float64))
    np.testing.assert_array_equal(table[order], values)


def test_kmeans_ends_where_lloyds_steps_do():
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(6, 5)).repeat(80, axis=0) + rng.normal(size=(480, 5))).astype(np.float32)
    labels = kmeans(points, 6, rng, n_steps=100)
    centres = np.array([points[labels == cluster].mean(axis=0) for cluster in range(6)])
    np.testing.assert_array_equal(labels, cdist(points, centres).argmin(axis=1))


def test_the_consensus_stops_early_only_where_its_mixtures_agree(monkeypatch):
    calls, fit = [], _consensus.fit_candidate
    monkeypatch.setattr(_consensus, "fit_candidate", lambda *arguments: calls.append(1) or fit(*arguments))
    for fold_change, n_domains, expected in ((6, 3, 16), (1.1, 9, 48)):
        tissue = read_tissue(st.datasets.simulate(1500, 3, fold_change=fold_change), Source())
        views = prepare(tissue, st.model.StDyerSettings(), np.random.default_rng(0)).views
        calls.clear()
        _consensus.consensus(views, views.spaces(views.layered), n_domains, np.random.default_rng(0))
        assert len(calls) == expected


def test_a_fit_gives_blas_its_threads_back(adata):
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        with own_threads() as outer, own_threads() as inner:
            assert outer == inner == 2
        domains(adata, 4)
        assert [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"] == [
            pool["num_threads"] for pool in before if pool["user_api"] == "blas"
        ]
