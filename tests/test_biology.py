import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import shapely
from helpers import domains, others_may_warn
from hypothesis import given
from hypothesis import strategies as strategy
from scipy.spatial.distance import cdist
from sklearn import metrics

import stdyer as st


def truth_of(adata, domain):
    return adata.obs.loc[adata.obs["domain"] == domain, "truth"].mode()[0]


@pytest.mark.parametrize("method", ["stdyer", "srdgn"])
def test_planted_markers_come_first_and_scores_are_complete(method):
    adata = st.datasets.simulate(500, 4, n_genes=80, n_sections=2)
    domains(adata, method=method, library_key="section", refinement="none")
    st.tl.svg_ig(adata, max_units=1000 if method == "stdyer" else 30)
    probabilities, ranking = adata.obsm["domain_probabilities"], adata.uns["svg_ig"]
    for domain in adata.obs["domain"].cat.categories:
        assert set(adata.var["marker_of"][ranking["names"][domain][:5]]) == {truth_of(adata, domain)}
        assert (ranking["directions"][domain][:5] == 1).all()
        assert (ranking["logfoldchanges"][domain][:5] > 1).all()
    totals = adata.varm["svg_ig"].sum(axis=0)
    np.testing.assert_allclose(totals, ranking["output_change"]["output_change"], rtol=0.02)
    if method == "stdyer":
        # At another domain's profile, a domain's output is next to nothing.
        outputs = [probabilities[probabilities.argmax(axis=1) == column, column].mean() for column in range(4)]
        np.testing.assert_allclose(totals, outputs, atol=0.03)


def test_absent_genes_rank_after_present_ones(fitted):
    st.tl.svg_ig(fitted, n_genes=80, max_units=50)
    scores, directions = (fitted.uns["svg_ig"][field]["0"] for field in ("scores", "directions"))
    by_presence = (scores > 0) & (directions > 0)
    assert (np.diff(by_presence.astype(int)) <= 0).all()
    assert scores[~by_presence].max() > scores[by_presence].min()


def test_scanpy_reads_the_ranking(fitted):
    st.tl.svg_ig(fitted, max_units=20)
    with others_may_warn():
        table = sc.get.rank_genes_groups_df(fitted, "1", key="svg_ig")
        dots = sc.pl.rank_genes_groups_dotplot(fitted, key="svg_ig", n_genes=3, return_fig=True)
        sc.pl.rank_genes_groups_heatmap(fitted, key="svg_ig", n_genes=3, show=False)
    assert len(table) == 50
    assert table["pvals"].isna().all()
    assert set(table["names"][:3]) <= set(dots.var_names)


def test_renamed_merged_and_subset_domains(fitted):
    planted = {truth_of(fitted, "0"), truth_of(fitted, "1")}
    fitted.obs["domain"] = fitted.obs["domain"].astype(str).replace({"0": "L2/3", "1": "L2/3", "2": "WM"})
    part = fitted[fitted.obs["domain"] != "3"].copy()
    st.tl.svg_ig(part, max_units=60)
    assert part.uns["svg_ig"]["names"].dtype.names == ("L2/3", "WM")
    assert set(part.var["marker_of"][part.uns["svg_ig"]["names"]["L2/3"][:6]]) <= planted
    assert set(part.var["marker_of"][part.uns["svg_ig"]["names"]["WM"][:4]]) == {truth_of(part, "WM")}
    assert st.pl.svg(part, n_genes=2).shape == (2, 3)
    part.obs.loc[part.obs_names[:10], "domain"] = "drawn"
    with pytest.raises(ValueError, match="labelled by hand"):
        st.tl.svg_ig(part)


def test_known_cortical_markers(real):
    adata = ad.read_h5ad(real / "dlpfc_151673.h5ad")
    st.tl.spatial_domains(adata, 7)
    st.tl.svg_ig(adata)
    matching = pd.crosstab(adata.obs["domain"], adata.obs["annotation"]).idxmax().rename(lambda name: name[-1])
    layers = {"MBP": "M", "PLP1": "M", "MOBP": "M", "PCP4": "5", "TMSB10": "5", "HPCAL1": "2"}
    assert sum(gene in adata.uns["svg_ig"]["names"][matching[layer]] for gene, layer in layers.items()) >= 5


def labelled(points, labels):
    adata = ad.AnnData(np.zeros((len(points), 1)), obsm={"spatial": points})
    adata.obs["domain"] = pd.Categorical(labels)
    return adata


def test_outlines_have_holes_pieces_and_true_sizes():
    points = np.mgrid[:60, :60].reshape(2, -1).T.astype(float)
    in_squares = (np.abs(points[:, 1] - 29.5) < 5) & (np.abs(np.abs(points[:, 0] - 29.5) - 15) < 5)
    adata = labelled(points, np.where(in_squares, "tumour", "stroma"))
    shapes = st.tl.domain_shapes(adata).set_index("domain")
    assert len(shapes.geometry["tumour"].geoms) == 2
    assert len(shapes.geometry["stroma"].interiors) == 2
    assert shapes.loc["tumour", ["area", "perimeter"]].tolist() == pytest.approx([200, 80], rel=0.01)
    assert shapes.loc["stroma", "area"] == pytest.approx(3400, rel=0.05)
    expected = shapely.distance(shapely.points(points), shapes.geometry["tumour"].boundary)
    np.testing.assert_allclose(adata.obs["domain_border_distance"], expected, atol=0.1, rtol=0.02)
    st.tl.domain_shapes(adata, include_tissue_edge=True)
    assert adata.obs["domain_border_distance"].iloc[0] < 1.5
    feature = json.loads(shapes.to_json())["features"][0]
    assert feature["properties"]["classification"]["name"] == "stroma"


@given(seed=strategy.integers(0, 1000), n=strategy.integers(2, 400), noise=strategy.floats(0, 0.5))
def test_outlines_are_valid_and_hold_their_units(seed, n, noise):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(n, 2)) ** 3
    adata = labelled(points, (points[:, 0] > 0) ^ (rng.random(n) < noise))
    shapes = st.tl.domain_shapes(adata).set_index("domain").geometry
    assert shapes.is_valid.all()
    assert shapely.intersects_xy(shapes[adata.obs["domain"].astype(str)].to_numpy(), points).mean() >= 0.97


def test_metrics_equal_direct_calculations():
    adata = st.datasets.simulate(300, 3, n_sections=2, n_genes=40)
    labels = domains(adata, 3, library_key="section")
    adata.obs.loc[adata.obs_names[:50], "truth"] = np.nan
    scores = st.metrics.evaluate(adata, truth_key="truth")
    assert list(scores.index) == ["S0", "S1", "pooled"]
    truth, embedding, points = adata.obs["truth"].to_numpy(), adata.obsm["X_domain"], adata.obsm["spatial"][300:]
    assert scores.loc["pooled", "ari"] == pytest.approx(metrics.adjusted_rand_score(truth[50:], labels[50:]))
    assert scores.loc["S0", "nmi"] == pytest.approx(metrics.normalized_mutual_info_score(truth[50:300], labels[50:300]))
    assert scores.loc["S1", "silhouette"] == pytest.approx(metrics.silhouette_score(embedding[300:], labels[300:]))
    assert scores.loc["pooled", "davies_bouldin"] == pytest.approx(metrics.davies_bouldin_score(embedding, labels))
    near = cdist(points, points).argsort(axis=1)[:, 1:7]
    assert scores.loc["S1", "continuity"] == pytest.approx((labels[300:][near] == labels[300:, None]).mean())
