"""Cuts of the tree, fits inside a domain, and the scale of the view."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import QUICK, ari, best_f1, domains, others_may_warn
from hypothesis import given
from hypothesis import strategies as strategy
from matplotlib.colors import rgb_to_hsv, to_rgb
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree
from sklearn.metrics import f1_score
from test_storage import golden

import stdyer as st
from stdyer._graph import unit_spacing, wide_mean
from stdyer._input import Layout, Source, read_tissue
from stdyer._partition import cluster_factors
from stdyer._partition._levels import _agreement_after_joining
from stdyer._preparation import prepare


def nests(fine, coarse):
    return (pd.crosstab(np.asarray(fine), np.asarray(coarse)) > 0).sum(axis=1).max() == 1


@given(first=strategy.integers(2, 24), second=strategy.integers(2, 24))
def test_cuts_nest_and_are_whole_results(_fitted, first, second):
    adata = st.tl.cut_domains(_fitted, first, key_added="a", copy=True)
    st.tl.cut_domains(adata, second, key="a", key_added="b")
    st.tl.cut_domains(adata, second, key_added="c")
    assert ari(adata.obs["b"], adata.obs["c"]) == 1
    levels = sorted(["a", "b", "domain"], key=lambda key: adata.obs[key].nunique())
    assert nests(adata.obs[levels[2]], adata.obs[levels[1]])
    assert nests(adata.obs[levels[1]], adata.obs[levels[0]])
    sizes, probabilities = adata.obs["a"].value_counts(sort=False), adata.obsm["a_probabilities"]
    assert (len(sizes), sizes.min() > 0, sizes.is_monotonic_decreasing) == (first, True, True)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), adata.obs["a"].cat.codes)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-4)
    assert adata.obs["a_confidence"].between(0, 1).all()
    assert len(set(adata.uns["a_colors"])) == first


def test_a_fine_cut_finds_what_a_coarse_fit_joined():
    both = st.datasets.simulate(1500, 6, pattern="blobs", n_sections=2)
    adata, query = both[:1500].copy(), both[1500:].copy()
    domains(adata, 3)
    st.tl.cut_domains(adata, 6)
    assert ari(adata.obs["truth"], adata.obs["domain_6"]) > 0.8

    st.tl.svg_ig(adata, key="domain_6", max_units=60)
    matching = pd.crosstab(adata.obs["domain_6"], adata.obs["truth"]).idxmax(axis=1)
    for name, truth in matching.items():
        assert (adata.var["marker_of"][adata.uns["svg_ig"]["names"][name][:4]] == truth).all()
    np.testing.assert_allclose(
        adata.varm["svg_ig"].sum(axis=0), adata.uns["svg_ig"]["output_change"].iloc[:, 0], atol=0.02
    )
    st.tl.transfer_domains(query, adata, key="domain_6")
    assert (query.obs["domain_6"].map(matching.to_dict()).astype(str) == query.obs["truth"].astype(str)).mean() > 0.85
    st.tl.cut_domains(query, 3, key="domain_6")
    assert nests(query.obs["domain_6"], query.obs["domain_6_3"])
    assert len(st.tl.domain_shapes(adata, key="domain_6")) == 6

    def hues(key):
        return rgb_to_hsv([to_rgb(color) for color in adata.uns[f"{key}_colors"]])[adata.obs[key].cat.codes, 0]

    assert np.abs((hues("domain_6") - hues("domain") + 0.5) % 1 - 0.5).max() < 0.04


def test_a_coarse_cut_adds_the_probabilities_up(fitted):
    st.tl.cut_domains(fitted, 2)
    joined = pd.crosstab(fitted.obs["domain"], fitted.obs["domain_2"]).to_numpy() > 0
    differences = np.abs(fitted.obsm["domain_2_probabilities"] - fitted.obsm["domain_probabilities"] @ joined)
    assert np.quantile(differences, 0.98) < 1e-5
    assert (fitted.obs["domain_2_confidence"] >= fitted.obs["domain_confidence"] - 1e-5).mean() > 0.98
    st.tl.svg_ig(fitted, key="domain_2", max_units=20)
    for number in (1, 25, 2.5):
        with pytest.raises(ValueError, match="from 2 to 24"):
            st.tl.cut_domains(fitted, number)


def test_a_result_of_format_1_is_cut_coarser():
    adata = golden("cohort")
    st.tl.cut_domains(adata, 2)
    assert nests(adata.obs["domain"], adata.obs["domain_2"])
    st.tl.svg_ig(adata, key="domain_2", max_units=20)
    st.pl.domain_tree(adata)
    with pytest.raises(ValueError, match="from 2 to 4"):
        st.tl.cut_domains(adata, 5)


def test_the_tree_shows_markers_and_the_clear_cut(fitted):
    ax = st.pl.domain_tree(fitted, n_genes=1)
    ax.figure.canvas.draw()
    texts = [text.get_text() for text in ax.texts]
    assert fitted.var["marker_of"][texts[:6]].notna().all()
    assert sorted(texts[-4:]) == ["0", "1", "2", "3"]
    dark = [number for number, bar in enumerate(ax.patches, 2) if sum(bar.get_facecolor()[:3]) < 1]
    assert dark == [4]


def test_a_fit_inside_some_domains_keeps_the_other_labels(tmp_path):
    both = st.datasets.simulate(1200, 5, n_sections=2, n_genes=80)
    both.obs["region"] = np.where(both.obs["truth"].isin(["D0", "D1", "D2"]), "tumour", both.obs["truth"].astype(str))
    adata, query = both[:1200].copy(), both[1200:].copy()
    st.tl.spatial_domains(adata, 3, restrict_to=("region", ["tumour"]), key_added="parts", **QUICK)
    with others_may_warn():
        adata.write_h5ad(tmp_path / "a.h5ad")
    adata = ad.read_h5ad(tmp_path / "a.h5ad")
    assert list(adata.obs["parts"].cat.categories) == ["tumour,0", "tumour,1", "tumour,2", "D3", "D4"]
    st.tl.transfer_domains(query, adata, key="parts")
    st.tl.cut_domains(adata, 2, key="parts", key_added="halves")
    for data, key in ((adata, "parts"), (query, "parts"), (adata, "halves")):
        outside = data.obs["region"] != "tumour"
        assert list(data.obs[key][outside]) == list(data.obs["region"][outside])
        assert key == "halves" or ari(data.obs["truth"][~outside], data.obs[key][~outside]) > 0.8
    st.tl.svg_ig(adata, key="parts", max_units=30)
    assert st.pl.svg(adata, n_genes=1).shape == (3, 2)
    st.pl.domain_tree(adata, key="parts")
    with pytest.raises(KeyError, match="restrict_to"):
        domains(adata, restrict_to=("region", ["stroma"]))
    del query.obs["region"]
    with pytest.raises(KeyError, match="Transfer those first"):
        st.tl.transfer_domains(query, adata, key="parts")


def typed_cells(n_units, seed, mixing=0.25):
    """Four domains, which differ only a little in their shares of six cell types."""
    adata, rng = (
        st.datasets.simulate(n_units, 4, pattern="blobs", n_genes=20, depth=1, rng=seed),
        np.random.default_rng(seed),
    )
    types = np.where(rng.random(n_units) < mixing, adata.obs["truth"].cat.codes, rng.integers(6, size=n_units))
    adata.obs["cell_type"] = np.array(["B", "T", "NK", "mast", "fat", "L2/3"])[types]
    return adata


def test_cell_types_are_read_from_a_column_and_matched_by_name():
    adata = typed_cells(1500, 0, mixing=0.7)
    adata.obsm["one_hot"] = pd.get_dummies(adata.obs["cell_type"]).to_numpy(float)
    np.testing.assert_array_equal(domains(adata, use_rep="one_hot"), expected := domains(adata, use_rep="cell_type"))
    assert ari(adata.obs["truth"], expected) > 0.8
    query = adata.copy()
    query.obs["cell_type"] = query.obs["cell_type"].replace({"fat": "adipocyte", "L2/3": None})
    with pytest.warns(UserWarning, match="adipocyte"):
        st.tl.transfer_domains(query, adata)
    assert ari(expected, query.obs["domain"]) > 0.9
    st.model.StDyer.setup_anndata(adata, use_rep="cell_type")
    model = st.model.StDyer(adata, 4, **QUICK)
    model.train()
    np.testing.assert_array_equal(model.predict(), expected)


@pytest.mark.parametrize("seed", range(2))
def test_faint_large_domains_get_a_wide_view(seed):
    adata = typed_cells(20_000, seed)
    narrow = ari(adata.obs["truth"], domains(adata, use_rep="cell_type", n_neighbors=18))
    labels = domains(adata, use_rep="cell_type")
    assert adata.uns["domain"]["params"]["width"] > 0
    assert ari(adata.obs["truth"], labels) > max(narrow + 0.15, 0.8)
    adata.obsm["spatial"] = adata.obsm["spatial"] / 1000
    st.tl.transfer_domains(adata, adata, key_added="again")
    assert ari(labels, adata.obs["again"]) > 0.99


@pytest.mark.parametrize("seed", range(4))
def test_islands_of_eight_cells_are_found(seed):
    adata = st.datasets.simulate(4000, 5, rare_share=0.05, rare_pieces=25, rng=seed)
    assert best_f1(adata.obs["truth"] == "D4", domains(adata, 5, rng=seed)) > 0.8


def test_spare_domains_are_not_spent_on_rings():
    options = {"rare_share": 0.025, "rare_pieces": 4, "fold_change": 30, "n_markers": 15}
    adata = st.datasets.simulate(8000, 2, pattern="blobs", **options)
    labels, islet = domains(adata, 4), np.asarray(adata.obs["truth"] == "D1")
    assert best_f1(islet, labels) > 0.95
    distance = KDTree(adata.obsm["spatial"][islet]).query(adata.obsm["spatial"])[0]
    assert pd.Series(distance[~islet] < 40).groupby(labels[~islet]).mean().nsmallest(3).max() < 0.3


def test_faint_regions_and_small_islets_each_get_their_scale(tmp_path):
    adata = st.datasets.simulate(20_000, 5, pattern="blobs", fold_change=1.4, rare_share=0.03, rare_pieces=20)
    islet, counts = np.asarray(adata.obs["truth"] == "D4"), adata.X.toarray()
    counts[np.ix_(islet, adata.var["marker_of"] == "D4")] += np.random.default_rng(0).poisson(5, (islet.sum(), 5))
    adata.X = counts
    labels = domains(adata, 5)
    assert adata.uns["domain"]["params"]["width"] > 0
    assert ari(adata.obs["truth"], labels) > 0.85
    assert best_f1(islet, labels) > 0.93
    with others_may_warn():
        adata.write_h5ad(tmp_path / "a.h5ad")
    st.tl.transfer_domains(adata, ad.read_h5ad(tmp_path / "a.h5ad"), key_added="again")
    assert ari(labels, adata.obs["again"]) > 0.999


def test_markers_explain_the_labels_that_the_model_gives_beside_islands():
    adata = st.datasets.simulate(6000, 3, rare_share=0.03, rare_pieces=12, fold_change=20, n_markers=10)
    islet, counts = np.asarray(adata.obs["truth"] == "D2"), adata.X.toarray()
    distance = KDTree(adata.obsm["spatial"][islet]).query(adata.obsm["spatial"])[0]
    shore = np.flatnonzero(~islet)[np.argsort(distance[~islet])[:100]]
    adata.X = counts + np.isin(np.arange(6000), shore)[:, None] * np.rint(0.4 * counts[islet].mean(axis=0))
    st.model.StDyer.setup_anndata(adata)
    model = st.model.StDyer(adata, 3)
    model.train()
    pipeline = model.pipeline
    graph, features = pipeline.transform(read_tissue(adata, Source()))
    assert graph.sides is not None
    seen = []
    pipeline.network.module.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    pipeline.explain(graph, features, [shore], np.eye(3, dtype=bool)[:1], 10)
    np.testing.assert_allclose(seen[0][:, 0, : features.factors.shape[1]], features.factors[shore], atol=1e-3)


def test_a_cell_type_that_only_clumps_is_no_island():
    adata = typed_cells(6000, 0, mixing=0)
    patches = st.datasets.simulate(6000, 2, n_genes=20, depth=1, rare_share=0.04, rare_pieces=10)
    adata.obsm["spatial"], inside = patches.obsm["spatial"], np.asarray(patches.obs["truth"] == "D1")
    for chances, expected in (((0.01, 0.5), 0), ((0, 1), 1)):
        rare = np.random.default_rng(0).random(6000) < np.take(chances, inside)
        adata.obs["types"] = np.where(rare, "beta", adata.obs["cell_type"])
        domains(adata, 2, use_rep="types")
        assert len(adata.uns["domain"]["model"]["islands.biases"]) == expected


def test_the_network_draws_sharper_borders_than_the_mixtures():
    adata = st.datasets.simulate(2500, 16)
    rng, settings = np.random.default_rng(0), st.model.StDyerSettings()
    mixtures = cluster_factors(prepare(read_tissue(adata, Source()), settings, rng).views, 16, rng).labels
    sharp = ari(adata.obs["truth"], domains(adata, 16, steps_per_round=20))
    assert sharp > ari(adata.obs["truth"], mixtures.argmax(axis=1)) + 0.03


@given(table=strategy.lists(strategy.lists(strategy.integers(1, 9), min_size=3, max_size=3), min_size=3, max_size=5))
def test_the_agreement_after_a_join_is_the_adjusted_rand_index(table):
    ours, theirs = (np.repeat(codes.ravel(), np.ravel(table)) for codes in np.indices(np.shape(table)))
    expected = ari(np.where(ours == 2, 0, ours), theirs)
    assert _agreement_after_joining(np.array(table, float))[0, 2] == pytest.approx(expected, abs=1e-9)


def test_a_radius_may_hold_any_number_of_units():
    adata = st.datasets.simulate(6000, 3, pattern="blobs", n_genes=60, depth=30, fold_change=2)
    assert ari(adata.obs["truth"], domains(adata, 3, radius=100)) > 0.8
    assert adata.uns["domain"]["params"]["width"] == pytest.approx(5, rel=0.1)
    st.tl.svg_ig(adata, max_units=50)
    assert all(
        adata.var["marker_of"][adata.uns["svg_ig"]["names"][name][:3]].nunique(dropna=False) == 1 for name in "012"
    )
    np.testing.assert_allclose(
        adata.varm["svg_ig"].sum(axis=0), adata.uns["svg_ig"]["output_change"].iloc[:, 0], atol=0.02
    )


def test_the_wide_mean_is_a_gaussian_that_stays_in_its_piece_of_tissue():
    grid = np.mgrid[:120, :120].reshape(2, -1).T.astype(float)
    image = np.sin(grid[:, 0] / 9) + np.cos(grid[:, 1] / 13)
    points, values = np.vstack([grid, grid + np.array([130, 0]), grid]), np.concatenate([image, image + 50, image + 99])
    layout = Layout(points, np.repeat([0, 0, 1], len(grid)), ["a", "b"])
    assert unit_spacing(layout) == pytest.approx(1, rel=0.1)
    found = wide_mean(values[:, None].astype(np.float32), layout, 4, np.ones(len(points), bool)).at(
        np.arange(len(grid))
    )
    expected = gaussian_filter(image.reshape(120, 120), 4)
    assert np.abs(found.reshape(120, 120) - expected)[12:-12, 12:-12].max() < 0.11
    assert found.max() < 2


@pytest.mark.parametrize("angle", [0, 0.4])
def test_bins_smaller_than_cells_are_summed(angle):
    coarse = st.datasets.simulate(20_000, 4, pattern="blobs", n_genes=600, depth=12, fold_change=2.5)
    grid = np.mgrid[:141, :141].reshape(2, -1).T * 10.0
    domain = coarse.obs["truth"].cat.codes.to_numpy()[KDTree(coarse.obsm["spatial"]).query(grid)[1]]
    rng = np.random.default_rng(0)
    donors = np.zeros(len(grid), int)
    for code in range(4):
        donors[domain == code] = rng.choice(
            np.flatnonzero(coarse.obs["truth"].cat.codes == code), (domain == code).sum()
        )
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    adata = ad.AnnData(sp.csr_matrix(coarse.X[donors]), var=coarse.var, obsm={"spatial": grid @ turn})
    labels = domains(adata)
    assert len(np.unique(adata.obsm["X_domain"], axis=0)) == 36**2
    assert ari(domain, labels) > 0.8
    st.tl.svg_ig(adata, max_units=40)
    assert adata.var["marker_of"][adata.uns["svg_ig"]["names"]["0"][:3]].nunique(dropna=False) == 1
    st.tl.transfer_domains(adata, adata, key_added="again")
    st.tl.cut_domains(adata, 6)
    assert ari(labels, adata.obs["again"]) == 1


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_tissue_is_one_domain(seed):
    adata = st.datasets.simulate(1500, 4, rng=seed)
    adata.obsm["spatial"] = np.random.default_rng(seed).permutation(adata.obsm["spatial"])
    with pytest.warns(UserWarning, match="no spatial structure"):
        assert set(domains(adata, None)) == {0}
    st.pl.domains(adata), st.pl.n_domains(adata), st.pl.domain_tree(adata)


def test_forty_domains_are_counted():
    adata = st.datasets.simulate(9600, 40, pattern="blobs", n_genes=400)
    assert len(set(domains(adata, None))) == pytest.approx(40, abs=4)


def test_smooth_tissue_is_not_taken_for_very_many_domains(real):
    with others_may_warn():
        adata = ad.read_h5ad(real / "brca_visium_pcs.h5ad")
    assert len(set(domains(adata, None, use_rep="X_pca"))) <= 30


def test_islets_have_no_rings_that_carry_their_markers(real):
    with others_may_warn():
        adata = ad.read_h5ad(real / "xenium_pancreas.h5ad")
    hormones, totals = ["INS", "GCG", "SST", "CHGA", "SCGN", "PCSK2", "PPY"], np.ravel(adata.X.sum(axis=1))
    endocrine = (np.ravel(adata[:, hormones].X.sum(axis=1)) > 0.3 * totals) & (totals >= 10)
    st.tl.spatial_domains(adata, 15)
    st.tl.svg_ig(adata, max_units=30)
    top = adata.uns["svg_ig"]["names"]
    islets = [name for name in adata.obs["domain"].cat.categories if set(top[name][:3]) & set(hormones)]
    assert f1_score(endocrine, adata.obs["domain"].isin(islets)) > 0.85
