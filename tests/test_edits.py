"""Results stay true when the user edits them, and nothing that the user made is lost."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import QUICK, as_spatialdata, domains, keys, others_may_warn
from hypothesis import given
from hypothesis import strategies as strategy
from matplotlib.colors import to_hex

import stdyer as st


def legend(adata, **options):
    found = np.ravel(st.pl.domains(adata, **options))[-1].get_legend()
    return {
        text.get_text(): to_hex(line.get_color())
        for text, line in zip(found.get_texts(), found.get_lines(), strict=True)
    }


def relabel(adata, names):
    adata.obs["domain"] = pd.Categorical(adata.obs["domain"].astype(str).replace(names))


def move(adata, n=3):
    adata.obs.loc[adata.obs_names[adata.obs["domain"] == "0"][:n], "domain"] = "1"


EDITS = {
    "renamed": lambda adata: adata.rename_categories("domain", ["tumour", "stroma", "immune", "fat"]),
    "merged": lambda adata: relabel(adata, {"1": "0"}),
    "swapped": lambda adata: relabel(adata, {"1": "0", "0": "1"}),
    "moved": move,
    "recoloured": lambda adata: adata.uns.update(domain_colors=["red", "green", "blue", "black"]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_second_fit_keeps_an_edited_result_whole(fitted, edit):
    EDITS[edit](fitted)
    labels, colors = fitted.obs["domain"].copy(), legend(fitted)
    with pytest.warns(UserWarning, match="kept as 'domain_old1'"):
        domains(fitted, 3)
    assert list(fitted.obs["domain_old1"]) == list(labels)
    assert legend(fitted, key="domain_old1") == colors
    st.tl.svg_ig(fitted, key="domain_old1", max_units=10)


def test_a_second_fit_replaces_a_result_that_was_only_cropped(fitted):
    crop = fitted[fitted.obs["domain"] != "1"].copy()
    domains(crop, 3)
    assert not [name for part in keys(crop) for name in part if "_old" in name]


def test_no_function_replaces_the_users_fields(fitted):
    fitted.uns |= {"spatial": {"library": {}}, "mine": {"a": 1}}
    with pytest.raises(ValueError, match="would replace"):
        st.tl.svg_ig(fitted, key_added="spatial")
    with pytest.warns(UserWarning, match="kept as 'mine_old1'"):
        st.tl.svg_ig(fitted, key_added="mine", max_units=5)
    assert (fitted.uns["mine_old1"], fitted.uns["spatial"]) == ({"a": 1}, {"library": {}})
    fitted.obs["domain_border_distance"] = 7.0
    with pytest.warns(UserWarning, match="kept as 'domain_border_distance_old1'"):
        st.tl.domain_shapes(fitted)
    assert (fitted.obs["domain_border_distance_old1"] == 7).all()

    stack = st.datasets.simulate(200, 3, n_sections=2, n_genes=40)
    stack.obsm["spatial_aligned"] = by_hand = np.ones((400, 2))
    with pytest.warns(UserWarning, match="kept as 'spatial_aligned_old1'"):
        st.pp.align_sections(stack, "section")
    np.testing.assert_array_equal(stack.obsm["spatial_aligned_old1"], by_hand)

    sdata = as_spatialdata(fitted)
    for _ in range(2):
        st.tl.domain_shapes(sdata, shapes_added="outlines")
    sdata["outlines"]["grade"] = 2
    with pytest.raises(ValueError, match="already has"):
        st.tl.domain_shapes(sdata, shapes_added="outlines")


def test_labels_by_hand_are_not_passed_off_as_the_models(fitted, adata):
    move(fitted)
    with pytest.raises(ValueError, match=r"3 units of \['1'\].*by hand"):
        st.tl.transfer_domains(adata, fitted)
    fitted.obs["domain"] = pd.Categorical(np.where(np.sin(fitted.obsm["spatial"][:, 0] / 20) > 0, "a", "b"))
    with pytest.raises(ValueError, match="by hand"):
        st.tl.svg_ig(fitted)


@given(order=strategy.permutations(list("0123")), dropped=strategy.sampled_from(["0", "2", "WM"]))
def test_a_name_has_one_colour_in_the_whole_and_in_a_crop(_fitted, order, dropped):
    import matplotlib.pyplot as plt

    adata, written = _fitted.copy(), legend(_fitted)
    adata.obs["domain"] = adata.obs["domain"].cat.reorder_categories(order)
    assert legend(adata) == written
    relabel(adata, {"1": "0", "3": "WM"})
    expected = {"0": written["0"], "2": written["2"], "WM": written["3"]}
    assert legend(adata) == expected
    with others_may_warn():
        crop = adata[adata.obs["domain"] != dropped].copy()
    assert legend(crop).items() < expected.items()
    plt.close("all")


def test_equal_names_in_the_annotation_get_equal_colours(fitted):
    fitted.rename_categories("domain", ["D3", "D2", "D1", "D0"])
    assert legend(fitted, truth_key="truth") == legend(fitted)


def test_markers_follow_their_tissue_and_go_stale_when_it_is_merged(fitted):
    def titles():
        return {row[0].get_title()[7:]: row[1].get_title() for row in st.pl.svg(fitted, n_genes=1)}

    st.tl.svg_ig(fitted, max_units=20)
    st.tl.domain_shapes(fitted)
    before = titles()
    relabel(fitted, {"0": "1", "1": "0", "2": "L2/3"})
    assert titles() == {"0": before["1"], "1": before["0"], "L2/3": before["2"], "3": before["3"]}
    st.pl.domains(fitted, color="border_distance")
    relabel(fitted, {"3": "0"})
    with pytest.raises(ValueError, match=r"\['0'\] were changed"):
        titles()
    with pytest.raises(ValueError, match="Measure it again"):
        st.pl.domains(fitted, color="border_distance")


def test_transferred_probabilities_follow_the_names(fitted, adata):
    relabel(fitted, {"0": "z", "1": "a", "3": "z"})
    st.tl.transfer_domains(adata, fitted)
    assert list(adata.obs["domain"].cat.categories) == ["2", "a", "z"]
    expected = fitted.obsm["domain_probabilities"] @ np.eye(3)[[2, 1, 0, 2]]
    np.testing.assert_allclose(adata.obsm["domain_probabilities"], expected, atol=1e-5)
    assert legend(adata) == legend(fitted)
    st.tl.svg_ig(adata, max_units=20)
    again = st.tl.transfer_domains(adata, adata, key_added="again", copy=True)
    assert list(again.obs["again"]) == list(adata.obs["domain"])


@pytest.mark.parametrize("place", ["layer", "raw"])
def test_markers_find_the_counts_after_scaling(fitted, place):
    expected = st.tl.svg_ig(fitted, max_units=20, copy=True).uns["svg_ig"]
    if place == "layer":
        fitted.layers["counts"] = fitted.X.copy()
    else:
        fitted.raw = fitted.copy()
        fitted = fitted[:, :30].copy()
    fitted.X = sc.pp.scale(fitted.X.toarray())
    st.tl.svg_ig(fitted, max_units=20)
    np.testing.assert_array_equal(fitted.uns["svg_ig"]["names"], expected["names"])
    assert st.pl.svg(fitted, n_genes=2).shape == (4, 3)
    fitted.raw = None
    fitted.layers.pop("counts", None)
    with pytest.raises(ValueError, match="no longer has the genes"):
        st.tl.svg_ig(fitted)


def test_labels_of_different_fits_are_refused_and_those_of_one_are_not():
    both = st.datasets.simulate(600, 4, n_sections=2, n_genes=60)
    first, second = both[:600].copy(), both[600:].copy()
    domains(first)
    st.tl.transfer_domains(second, first)
    joined = ad.concat([first, second], uns_merge="first")
    st.tl.svg_ig(joined, max_units=40)
    st.tl.transfer_domains(second, joined)

    # Another fit numbers the same tissue in another way.
    second.obsm["domain_probabilities"] = second.obsm["domain_probabilities"][:, ::-1]
    second.obs["domain"] = pd.Categorical(second.obsm["domain_probabilities"].argmax(axis=1).astype(str))
    for merge, error in {"first": ValueError, None: KeyError}.items():
        joined = ad.concat([first, second], uns_merge=merge)
        for call in (st.tl.svg_ig, lambda data: st.tl.transfer_domains(both, data, library_key="section")):
            with pytest.raises(error, match="different fits"):
                call(joined)


@pytest.mark.parametrize("seed", range(3))
def test_the_central_domain_gets_its_markers(seed):
    adata = st.datasets.simulate(1500, 3, pattern="blobs", rng=seed)
    st.tl.spatial_domains(adata, 3, **QUICK)
    st.tl.svg_ig(adata)
    for name, truth in pd.crosstab(adata.obs["domain"], adata.obs["truth"]).idxmax(axis=1).items():
        assert (adata.var["marker_of"][adata.uns["svg_ig"]["names"][name][:5]] == truth).all()


def test_fold_changes_and_shares_are_scanpys():
    adata = st.datasets.simulate(400, 3, n_sections=3, n_genes=60, batch_effect=0.8)
    domains(adata, 3, library_key="section")
    st.tl.svg_ig(adata, max_units=30)
    with others_may_warn():
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        sc.tl.rank_genes_groups(adata, "domain", pts=True)
    ours, theirs = (sc.get.rank_genes_groups_df(adata, None, key=key) for key in ("svg_ig", "rank_genes_groups"))
    both = ours.merge(theirs, on=["group", "names"])
    assert len(both) == 150
    for column in ("logfoldchanges", "pct_nz_group", "pct_nz_reference"):
        np.testing.assert_allclose(both[f"{column}_x"], both[f"{column}_y"], atol=1e-3)
