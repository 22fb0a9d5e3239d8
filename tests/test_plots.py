import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import domains, keys
from matplotlib.colors import to_rgb, to_rgba_array
from scipy.spatial import KDTree
from skimage.color import rgb2lab

import stdyer as st


def dot_colors(ax):
    return ax.collections[0].get_facecolor()


def test_units_are_drawn_in_their_domains_colour(fitted):
    before, given = keys(fitted), plt.subplot()
    ax = st.pl.domains(fitted, ax=given)
    assert ax is given
    assert ax.yaxis_inverted()
    assert ax.get_aspect() == 1
    expected = to_rgba_array(fitted.uns["domain_colors"])[fitted.obs["domain"].cat.codes]
    np.testing.assert_allclose(dot_colors(ax), expected, atol=1e-6)
    assert keys(fitted) == before


def test_highlight_confidence_and_annotation(fitted):
    ax = st.pl.domains(fitted, groups="2")
    np.testing.assert_array_equal(np.ptp(dot_colors(ax)[:, :3], axis=1) > 0, fitted.obs["domain"] == "2")
    expected = plt.get_cmap("viridis")(fitted.obs["domain_confidence"].to_numpy())
    np.testing.assert_allclose(dot_colors(st.pl.domains(fitted, color="confidence")), expected, atol=0.02)
    ours, theirs = st.pl.domains(fitted, truth_key="truth")
    assert (dot_colors(ours) == dot_colors(theirs)).all(axis=1).mean() > 0.9
    with pytest.raises(KeyError, match="groups"):
        st.pl.domains(fitted, groups="9")


def test_names_stay_text(fitted):
    names = ["$\\bad{$", "_hidden", "L2/3", "a & b"]
    fitted.rename_categories("domain", names)
    for ax in (st.pl.domains(fitted), st.pl.composition(fitted)):
        ax.figure.canvas.draw()
        assert [text.get_text() for text in ax.get_legend().get_texts()] == names


def test_a_cohort_has_one_legend_and_true_shares():
    adata = st.datasets.simulate(300, 3, n_sections=3, n_genes=40)
    labels = domains(adata, 3, library_key="section")
    axes = st.pl.domains(adata)
    assert [ax.get_title() for ax in axes] == ["S0", "S1", "S2"]
    assert sum(ax.get_legend() is not None for ax in axes) == 1
    assert st.pl.composition(adata).patches[0].get_width() == pytest.approx((labels[:300] == 0).mean())


def test_fifty_touching_domains_differ_clearly():
    adata = st.datasets.simulate(5000, 50, pattern="blobs", n_genes=50, n_markers=1)
    lab = rgb2lab(dot_colors(st.pl.domains(adata, key="truth"))[:, :3])
    codes = adata.obs["truth"].cat.codes.to_numpy()
    near = KDTree(adata.obsm["spatial"]).query(adata.obsm["spatial"], 4)[1]
    assert np.linalg.norm(lab[near] - lab[:, None], axis=2)[codes[near] != codes[:, None]].min() > 30
    assert len(np.unique(lab, axis=0)) == 50


def test_large_sections_are_drawn_as_pixels():
    adata = st.datasets.simulate(50_000, 2, n_genes=10, depth=2)
    adata.uns["truth_colors"] = ["red", "blue"]
    ax = st.pl.domains(adata, key="truth")
    ax.figure.canvas.draw()
    pixels = ax.images[0].get_array() / 255
    for rows, color in ((pixels[20:100], "red"), (pixels[-100:-20], "blue")):
        assert (rows[..., :3] == to_rgb(color)).all(axis=2).mean() > 0.9


def test_spots_lie_on_their_image(published):
    adata = st.datasets.visium_muscle()
    adata.obs["domain"] = "muscle"
    ax = st.pl.domains(adata)
    image = ax.images[0]
    x, y = (image.get_transform() - ax.transData).inverted().transform(adata.obsm["spatial"]).astype(int).T
    brightness = np.asarray(image.get_array())[..., 1]
    assert brightness[y, x].mean() < np.median(brightness) - 0.1


def test_a_zoomed_map_of_many_units_stays_sharp():
    points = np.mgrid[:400, :400].reshape(2, -1).T.astype(float)
    adata = ad.AnnData(obs=pd.DataFrame({"domain": points.sum(axis=1) % 2}).rename(index=str), obsm={"spatial": points})
    ax = st.pl.domains(adata, palette=["black", "white"], crop=(9.5, 13.5, 9.5, 13.5))
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1]
    x, y = ax.transData.transform([(10.4, 10.4), (10.6, 10.4), (10.6, 10.6)]).astype(int).T
    assert pixels[y, x, 0].tolist() == [0, 255, 0]


def test_genes_palettes_and_aligned_annotations():
    adata = st.datasets.simulate(200, 3, n_sections=5, n_genes=30)
    options = {"key": "truth", "library_key": "section"}
    axes = st.pl.domains(adata, truth_key="truth", palette={"D1": "red"}, n_columns=3, **options).reshape(2, 5)
    for own, truth in axes.T:
        first, second = own.get_subplotspec(), truth.get_subplotspec()
        assert (second.colspan, second.rowspan[0]) == (first.colspan, first.rowspan[0] + 1)
    colors = axes[0, 0].collections[0].get_facecolor()
    assert list((colors == [1, 0, 0, 1]).all(axis=1)) == list(adata.obs["truth"][:200] == "D1")
    gene = adata.var_names[adata.var["marker_of"] == "D2"][0]
    green = st.pl.domains(adata, color=gene, sections="S0", **options).collections[0].get_facecolor()[:, 1]
    assert pd.Series(green).groupby(adata.obs["truth"][:200].to_numpy(), observed=True).mean().idxmax() == "D2"
