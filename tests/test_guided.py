"""Fits that learn from the user's labels."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, ari, as_spatialdata, keys, others_may_warn
from hypothesis import given, settings
from hypothesis import strategies as strategy
from scipy.spatial import KDTree
from sklearn.metrics import f1_score, roc_auc_score

import stdyer as st
from stdyer._input import read_labels


def draw(adata, n=8, column="truth", without=(), seed=0):
    labels = adata.obs[column].astype(str)
    chosen = labels[~labels.isin(without)].groupby(labels).sample(n, random_state=seed).index
    adata.obs["drawn"] = labels.where(labels.index.isin(chosen))
    return adata


def guided(adata, n_domains=None, **options):
    st.tl.spatial_domains(adata, n_domains, **{"labels_key": "drawn"} | QUICK | options)
    return adata.obs[options.get("key_added", "domain")].astype(str)


@pytest.mark.parametrize("method", ["stdyer", "srdgn"])
def test_domains_take_the_names_and_labelled_units_keep_theirs(adata, method):
    draw(adata)
    wrong = adata.obs.index[adata.obs["drawn"] == "D0"][0]
    adata.obs.loc[wrong, "drawn"] = "D3"
    adata.obs["drawn"] = pd.Categorical(adata.obs["drawn"], ["D3", "unused", "D1", "D0", "D2"])
    adata.uns["drawn_colors"] = ["#000003", "#ffffff", "#000001", "#000000", "#000002"]
    labels, known = guided(adata, method=method), adata.obs["drawn"].notna()
    assert list(adata.obs["domain"].cat.categories) == ["D3", "D1", "D0", "D2"]
    assert list(adata.uns["domain_colors"]) == ["#000003", "#000001", "#000000", "#000002"]
    assert list(labels[known]) == list(adata.obs["drawn"][known])
    assert (labels == adata.obs["truth"]).mean() > 0.92
    assert list(adata.obs["domain_confidence"] == 1) == list(known)
    np.testing.assert_array_equal(adata.obsm["domain_probabilities"].argmax(axis=1), adata.obs["domain"].cat.codes)


def test_an_unguided_fit_cannot_see_labels(adata):
    plain = ad.AnnData(adata.X, var=adata.var[[]], obsm={"spatial": adata.obsm["spatial"]})
    for data in (plain, draw(adata)):
        st.tl.spatial_domains(data, 4, **QUICK)
    np.testing.assert_array_equal(plain.obsm["X_domain"], adata.obsm["X_domain"])


def test_place_tells_apart_what_expression_cannot():
    adata = st.datasets.simulate(2000, 3, n_genes=80)
    x = adata.obsm["spatial"][:, 0]
    side = np.where(x < np.median(x), " left", " right")
    adata.obs["wanted"] = adata.obs["truth"].astype(str) + np.where(adata.obs["truth"] == "D1", side, "")
    middle = adata.obs["truth"] == "D1"
    assert (guided(draw(adata, 15, "wanted")) == adata.obs["wanted"])[middle].mean() > 0.8
    st.tl.svg_ig(adata, max_units=20)


def test_one_name_may_cover_several_kinds_of_tissue():
    adata = st.datasets.simulate(2000, 6, n_genes=80)
    adata.obs["wanted"] = adata.obs["truth"].astype(str).replace(dict.fromkeys(["D0", "D2", "D5"], "other"))
    draw(adata)
    adata.obs["drawn"] = adata.obs["wanted"].where(adata.obs["drawn"].notna())
    assert (guided(adata) == adata.obs["wanted"]).mean() > 0.9


@pytest.mark.parametrize("left_out", ["D0", "D2"])
def test_tissue_without_labels_is_doubted_or_found(adata, left_out):
    unnamed = draw(adata, without=[left_out]).obs["truth"] == left_out
    guided(adata)
    assert roc_auc_score(~unnamed, adata.obs["domain_confidence"]) > 0.9
    assert adata.obs["domain_confidence"][unnamed].median() < 0.3
    assert f1_score(unnamed, guided(adata, 4) == "0") > 0.85


def test_with_one_name_the_number_is_chosen(adata):
    labels = guided(draw(adata, without=["D0", "D2", "D3"]))
    assert list(adata.obs["domain"].cat.categories) == ["D1", "0", "1", "2"]
    assert ari(adata.obs["truth"], labels) > 0.8


def test_a_correction_spreads_and_the_rest_stays():
    adata = st.datasets.simulate(2000, 5, n_genes=80)
    truth = adata.obs["truth"].astype(str)
    adata.obs["joined"] = truth.replace("D4", "D3")
    before = guided(draw(adata, 10, "joined"))
    edits = truth[truth == "D4"].sample(30, random_state=0).index
    adata.obs["domain"] = before.mask(before.index.isin(edits), "new")
    after = guided(adata, labels_key="domain", key_added="mended")
    assert (after[edits] == "new").all()
    assert f1_score(truth == "D4", after == "new") > 0.75
    assert (after == before)[truth != "D4"].mean() > 0.97

    patch = KDTree(adata.obsm["spatial"]).query(adata.obsm["spatial"][truth == "D1"].mean(axis=0), 15)[1]
    adata.obs.iloc[patch, adata.obs.columns.get_loc("mended")] = "D0"
    with pytest.warns(UserWarning, match="mended_old1"):
        again = guided(adata, labels_key="mended", key_added="mended")
    assert (again.iloc[patch] == "D0").all()
    assert (again[edits] == "new").all()
    assert (again == after).mean() > 0.96


def test_a_guided_result_is_a_whole_one(tmp_path):
    both = st.datasets.simulate(900, 4, n_genes=80, n_sections=2)
    adata, query = draw(both[:900].copy()), both[900:].copy()
    labels = guided(adata)
    with others_may_warn():
        adata.write_h5ad(tmp_path / "a.h5ad")
    adata = ad.read_h5ad(tmp_path / "a.h5ad")
    st.tl.svg_ig(adata, max_units=30)
    for name in labels.unique():
        assert (adata.var["marker_of"][adata.uns["svg_ig"]["names"][name][:3]] == name).all()
    for number in (2, 7):
        st.tl.cut_domains(adata, number)
    assert all(name in joined.split("+") for name, joined in zip(labels, adata.obs["domain_2"], strict=True))
    assert list(adata.obs["domain_7"].str.split(",").str[0]) == list(labels)
    assert sorted(st.tl.domain_shapes(adata)["domain"]) == ["D0", "D1", "D2", "D3"]
    st.pl.domain_tree(adata)
    st.tl.transfer_domains(query, adata)
    assert (query.obs["domain"].astype(str) == query.obs["truth"]).mean() > 0.9

    st.model.StDyer.setup_anndata(adata, labels_key="drawn")
    model = st.model.StDyer(adata, **QUICK)
    model.train()
    assert list(np.take(model.domain_names, model.predict())) == list(labels)
    model.save(tmp_path / "model")
    assert st.model.StDyer.load(tmp_path / "model", query).domain_names == ["D0", "D1", "D2", "D3"]
    st.tl.transfer_domains(query, tmp_path / "model", key_added="saved")
    assert list(query.obs["saved"]) == list(query.obs["domain"])


def test_a_reference_may_have_only_an_annotation():
    both = st.datasets.simulate(700, 4, n_genes=80, n_sections=3)
    reference, query = as_spatialdata(both[:1400, :70]), both[1400:, 5:].copy()
    query.obsm["spatial"] = query.obsm["spatial"] / 1000
    untouched = keys(reference["table"])
    st.tl.transfer_domains(query, reference, key="truth", key_added="found")
    assert (query.obs["found"].astype(str) == query.obs["truth"]).mean() > 0.9
    assert keys(reference["table"]) == untouched
    st.tl.svg_ig(query, key="found", max_units=20)
    query.var_names = "other_" + query.var_names
    with pytest.raises(ValueError, match="share no genes"):
        st.tl.transfer_domains(query, reference, key="truth", key_added="found")


def test_one_annotated_section_labels_a_cohort_beyond_the_training_sample():
    adata = st.datasets.simulate(800, 4, n_genes=80, n_sections=3)
    adata.obs["drawn"] = adata.obs["truth"].where(adata.obs["section"] == "S1")
    labels = guided(adata, library_key="section", max_training_units=600)
    assert (labels == adata.obs["truth"]).groupby(adata.obs["section"], observed=True).mean().min() > 0.9


def test_summed_bins_keep_their_own_labels():
    adata = st.datasets.simulate(6400, 2, n_genes=60, depth=30)
    order = np.argsort(adata.obs["truth"].to_numpy(), kind="stable")
    adata = adata[order].copy()
    adata.obsm["spatial"] = np.mgrid[:80, :80].reshape(2, -1).T * 8.0
    draw(adata).obs.iloc[[0, 1, 80], -1] = ["D0", "D0", "D1"]
    known = adata.obs["drawn"].notna()
    assert list(guided(adata)[known]) == list(adata.obs["drawn"][known])
    assert len(np.unique(adata.obsm["X_domain"], axis=0)) == 1600


@settings(max_examples=10)
@given(
    blank=strategy.sampled_from([None, np.nan, "", " ", "nan", "NA", "Unknown", "-1"]),
    dtype=strategy.sampled_from([object, "category", "string"]),
)
def test_every_way_of_saving_no_label_is_read_alike(blank, dtype):
    adata = ad.AnnData(obs=pd.DataFrame({"a": ["L10", blank, " L2", "L2"]}, list("wxyz"), dtype=dtype))
    adata.obs["b"] = [10.0, np.nan, 2.0, 2.0]
    assert list(read_labels(adata, "a", "key", np.arange(4)).astype(object)) == ["L10", np.nan, "L2", "L2"]
    assert list(read_labels(adata, "b", "key", np.arange(4)).categories) == ["2", "10"]


def test_labels_that_cannot_guide_are_refused(adata):
    draw(adata).obs["none"], adata.obs["all"] = np.nan, np.arange(adata.n_obs) / 7
    before = keys(adata)
    for key, number, message in (
        ("none", None, "but gives 0"),
        ("all", None, "but gives 900"),
        ("drawn", 3, "less than the 4 names"),
        ("truth", 5, "none is left"),
    ):
        with pytest.raises(ValueError, match=message):
            guided(adata, number, labels_key=key)
    with pytest.raises(KeyError, match="labels_key='absent'"):
        guided(adata, labels_key="absent")
    assert keys(adata) == before


def test_a_few_labels_beat_none_on_real_tissue(real):
    with others_may_warn():
        adata = ad.read_h5ad(real / "merfish_hypo_m0.14_155.h5ad")
    labels = guided(draw(adata, 10, "annotation"))
    assert ari(adata.obs["annotation"].where(adata.obs["drawn"].isna()), labels) > 0.58
