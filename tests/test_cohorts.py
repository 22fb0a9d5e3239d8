import anndata as ad
import numpy as np
import pytest
from helpers import QUICK, ari, best_f1, domains, keys

import stdyer as st


@pytest.fixture(scope="module")
def _pair():
    both = st.datasets.simulate(900, 4, n_sections=2, n_genes=80, batch_effect=0.5)
    return st.tl.spatial_domains(both[:900].copy(), 4, copy=True, **QUICK), both[900:].copy()


@pytest.fixture
def pair(_pair):
    return _pair[0].copy(), _pair[1].copy()


def test_batch_effects_are_removed_by_default():
    adata = st.datasets.simulate(700, 4, n_sections=3, batch_effect=0.9)
    assert ari(adata.obs["truth"], domains(adata, library_key="section")) > 0.8
    assert ari(adata.obs["truth"], domains(adata, library_key="section", batch_key=False)) < 0.5


def test_a_domain_of_one_sample_stays_its_own():
    adata = st.datasets.simulate(900, 5, n_sections=3, rare_share=0.25, batch_effect=0.5)
    with pytest.warns(UserWarning, match="domain 4 comes almost entirely from batch 'S0'"):
        labels = domains(adata, 5, library_key="section")
    assert best_f1(adata.obs["truth"] == "D4", labels) > 0.85
    assert list(adata.uns["domain"]["diagnostics"]["domains"]["private_to"]) == ["", "", "", "", "S0"]


@pytest.mark.parametrize(("kept", "at_least"), [(["L1", "L2/3", "L5", "L6"], 0.83), (["L1", "L2/3"], 0.75)])
def test_real_samples_share_their_layers(published, kept, at_least):
    adata = st.datasets.starmap_mpfc()
    adata = adata[(adata.obs["section"] != "BZ5") | adata.obs["annotation"].isin(kept)].copy()
    st.tl.spatial_domains(adata, 4, library_key="section")
    assert ari(adata.obs["annotation"], adata.obs["domain"]) > at_least


@pytest.mark.parametrize("mirror", [1, -1])
def test_a_moved_and_cropped_section_is_aligned_back(mirror):
    adata = st.datasets.simulate(1500, 8, pattern="blobs", units="spots", n_sections=2)
    adata = adata[(adata.obs["section"] == "S0") | (adata.obsm["spatial"][:, 0] > 129)].copy()
    original = adata.obsm["spatial"].copy()
    turn = np.array([[np.cos(2), np.sin(2)], [-np.sin(2), np.cos(2)]]) * [1, mirror]
    adata.obsm["spatial"][1500:] = original[1500:] @ turn + 3000
    with pytest.raises(ValueError, match="align_sections"):
        domains(adata, library_key="section", stack=True)

    st.pp.align_sections(adata, "section")
    assert adata.uns["spatial_aligned"]["mirrored"].iloc[0] == (mirror < 0)
    spacing = np.linalg.norm(original[1] - original[0])
    assert np.linalg.norm(adata.obsm["spatial_aligned"] - original, axis=1).max() < spacing
    assert adata.uns["spatial_aligned"]["overlap"].iloc[0] > 0.95
    labels = domains(adata, 8, library_key="section", stack=True, spatial_key="spatial_aligned")
    assert ari(adata.obs["truth"], labels) > 0.85


def test_transfer_uses_the_references_names_and_colours(pair):
    reference, query = pair
    names = reference.obs.groupby("domain", observed=True)["truth"].agg(lambda own: own.mode()[0])
    reference.rename_categories("domain", list(names))
    reference.uns["domain_colors"] = ["red", "green", "blue", "black"]
    query = query[:, ::-1].copy()
    st.tl.transfer_domains(query, reference)
    assert (query.obs["domain"].astype(str) == query.obs["truth"].astype(str)).mean() > 0.92
    assert list(query.obs["domain"].cat.categories) == list(names)
    assert list(query.uns["domain_colors"]) == ["red", "green", "blue", "black"]
    assert query.obs["domain_confidence"].median() > 0.7


def test_transfer_from_a_saved_model(pair, tmp_path):
    reference, query = pair
    st.model.StDyer.setup_anndata(reference)
    model = st.model.StDyer(reference, 4, **QUICK)
    model.train()
    model.save(tmp_path)
    expected = st.tl.transfer_domains(query, reference, copy=True)
    for source in (model, tmp_path):
        assert list(st.tl.transfer_domains(query, source, copy=True).obs["domain"]) == list(expected.obs["domain"])


def test_missing_genes_are_reported_or_refused(pair):
    reference, query = pair
    fewer = query[:, 16:].copy()
    with pytest.warns(UserWarning, match="lacks 16 of the model's 80"):
        st.tl.transfer_domains(fewer, reference)
    assert ari(fewer.obs["truth"], fewer.obs["domain"]) > 0.75
    few = query[:, :30].copy()
    before = keys(few)
    with pytest.raises(ValueError, match="lacks 50"):
        st.tl.transfer_domains(few, reference)
    assert keys(few) == before


def test_foreign_tissue_gets_low_confidence(pair):
    foreign = st.datasets.simulate(900, 4, n_genes=80, rng=5)
    st.tl.transfer_domains(foreign, pair[0])
    assert foreign.obs["domain_confidence"].mean() < 0.4


def test_a_new_domain_gets_low_confidence():
    both = st.datasets.simulate(2000, 5, n_sections=2, rare_share=0.15)
    reference, query = both[2000:].copy(), both[:2000].copy()
    domains(reference)
    st.tl.transfer_domains(query, reference)
    confidence = query.obs.groupby("truth", observed=True)["domain_confidence"].mean()
    assert confidence["D4"] < 0.55
    assert confidence.drop("D4").min() > 0.8


def test_batch_key_groups_sections():
    first, second = (
        st.datasets.simulate(500, 4, n_sections=2, batch_effect=0.9)[rows] for rows in (np.s_[:500], np.s_[500:])
    )
    adata = ad.concat([first, first, second], label="slice", index_unique="-")
    assert ari(adata.obs["truth"], domains(adata, library_key="slice", batch_key="section")) > 0.75
    assert len(adata.uns["domain"]["model"]["features.batches.shifts"]) == 2
