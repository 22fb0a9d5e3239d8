"""The batch correction removes what is technical, keeps what is biology, and says what it cannot tell."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import ari, best_f1, domains, others_may_warn
from hypothesis import given
from hypothesis import strategies as strategy
from scipy.spatial import KDTree
from sklearn.metrics import roc_auc_score

import stdyer as st
from stdyer._features import BatchConfig
from stdyer._features._batch_effects import _explained_by_composition, _nest


def diagnostics(adata, name):
    return adata.uns["domain"]["diagnostics"][name]


@pytest.fixture
def mpfc(published):
    return st.datasets.starmap_mpfc()


def with_lesion(adata, inside, seed=0):
    rng, counts = np.random.default_rng(seed), adata.X.toarray()
    counts[np.ix_(inside, rng.permutation(adata.n_vars)[:12])] += rng.poisson(4, (inside.sum(), 12))
    adata.X = sp.csr_matrix(counts)
    adata.obs["annotation"] = np.where(inside, "lesion", adata.obs["annotation"].astype(str))
    return adata


def punched(adata, n_cores=24, size=90):
    points, core = adata.obsm["spatial"].astype(float), np.full(adata.n_obs, -1)
    for near in KDTree(points).query(np.random.default_rng(0).permutation(points), size)[1]:
        if core.max() < n_cores - 1 and (core[near] < 0).all():
            core[near] = core.max() + 1
    adata.obs["core"] = core
    return adata[core >= 0].copy()


@pytest.mark.parametrize(("sick", "layers"), [("BZ9", ["L5"]), ("BZ14", ["L5", "L6"])])
def test_a_lesion_is_the_private_domain(mpfc, sick, layers):
    adata = with_lesion(mpfc, ((mpfc.obs["section"] == sick) & mpfc.obs["annotation"].isin(layers)).to_numpy())
    labels = domains(adata, 5, library_key="section")
    assert ari(adata.obs["annotation"], labels) > 0.77
    lesion = np.bincount(labels[adata.obs["annotation"] == "lesion"]).argmax()
    assert list(np.flatnonzero(diagnostics(adata, "domains")["private_to"] == sick)) == [lesion]


def test_transfer_leaves_the_healthy_rest_in_place_and_doubts_the_lesion(mpfc):
    reference, query = mpfc[mpfc.obs["section"] != "BZ9"].copy(), mpfc[mpfc.obs["section"] == "BZ9"].copy()
    domains(reference, library_key="section")
    healthy = st.tl.transfer_domains(query, reference, copy=True).obs["domain"]
    inside = (query.obs["annotation"] == "L5").to_numpy()
    st.tl.transfer_domains(with_lesion(query, inside), reference)
    assert (query.obs["domain"] == healthy)[~inside].mean() > 0.85
    assert query.obs["domain_confidence"][inside].median() < 0.3


@pytest.mark.parametrize("seed", range(2))
def test_cores_are_corrected_only_where_they_need_it(seed):
    clean = punched(st.datasets.simulate(6000, 5, pattern="blobs", rng=seed))
    truth, affected, rng = clean.obs["truth"], clean.copy(), np.random.default_rng(seed)
    factors = rng.lognormal(0, 0.5, (24, clean.n_vars))[clean.obs["core"]]
    affected.X = sp.csr_matrix(rng.poisson(clean.X.toarray() * factors), dtype=np.float32)
    without, default = (ari(truth, domains(clean, 5, library_key="core", batch_key=key)) for key in (False, None))
    assert default > without - 0.03
    assert diagnostics(clean, "batches")["trust"].min() > 0.9
    without, default = (ari(truth, domains(affected, 5, library_key="core", batch_key=key)) for key in (False, None))
    assert default > max(without - 0.03, 0.75)


@pytest.mark.parametrize(("spread", "gain"), [(0, -0.08), (0.9, 0.1)])
def test_real_cores_keep_their_layers_and_lose_a_planted_effect(published, spread, gain):
    adata, rng = punched(st.datasets.osmfish(), 30), np.random.default_rng(0)
    adata.X = np.rint(adata.X.toarray() * rng.lognormal(0, spread, (30, adata.n_vars))[adata.obs["core"]])
    without, default = (domains(adata, 11, library_key="core", batch_key=key) for key in (False, None))
    assert ari(adata.obs["annotation"], default) > ari(adata.obs["annotation"], without) + gain


@pytest.mark.parametrize("seed", range(3))
def test_a_uniform_sample_gets_its_own_domain(seed):
    adata = st.datasets.simulate(900, 4, n_sections=3, rng=seed)
    adata = adata[(adata.obs["section"] != "S2") | (adata.obs["truth"] == "D1")].copy()
    assert best_f1(adata.obs["truth"] == "D1", domains(adata, library_key="section")) > 0.9
    uncertainty = diagnostics(adata, "batches")["uncertainty"]
    assert uncertainty.iloc[2] > 3 * uncertainty.iloc[:2].max()


def test_a_uniform_sample_under_a_strong_batch_effect_is_doubted():
    adata = st.datasets.simulate(900, 4, n_sections=3, batch_effect=1.2, fold_change=2.5)
    adata = adata[(adata.obs["section"] != "S2") | (adata.obs["truth"] == "D1")].copy()
    with pytest.warns(UserWarning) as caught:
        domains(adata, library_key="section")
    assert any("batch effect of 'S2' cannot be told" in str(warning.message) for warning in caught)
    assert adata.obs["domain_confidence"][adata.obs["section"] == "S2"].median() < 0.5


def test_a_domain_that_is_other_tissue_in_one_sample_is_named():
    """Two samples have a tissue each that the other lacks, and there is one domain too few to tell them apart."""
    adata = st.datasets.simulate(900, 4, n_sections=3, batch_effect=0.1)
    labels = domains(adata, library_key="section")
    assert diagnostics(adata, "domains")["marker_agreement"].between(0.7, 1.3).all()
    from stdyer._diagnostics import diagnose
    from stdyer._input import Source, read_tissue
    from stdyer._preparation import prepare

    features = prepare(
        read_tissue(adata, Source(library_key="section")), st.model.StDyerSettings(), np.random.default_rng(0)
    ).features
    swapped = np.where((adata.obs["section"] == "S1") & (labels < 2), 1 - labels, labels)
    found = diagnose(features, swapped, np.ones(len(labels)), list("abcd"))["domains"]
    assert list(found["differs_in"]) == ["S1", "S1", "", ""]


@pytest.mark.parametrize(("reference", "query", "lacks"), [("BZ5", "BZ14", "L6"), ("BZ9", "BZ5", "L2/3")])
def test_a_layer_that_the_reference_lacks_gets_low_confidence(mpfc, reference, query, lacks):
    reference = mpfc[(mpfc.obs["section"] == reference) & (mpfc.obs["annotation"] != lacks)].copy()
    query = mpfc[mpfc.obs["section"] == query].copy()
    domains(reference, 3)
    st.tl.transfer_domains(query, reference)
    assert roc_auc_score(query.obs["annotation"] == lacks, -query.obs["domain_confidence"]) > 0.8


def test_a_crop_of_the_fitted_section_keeps_its_labels(fitted):
    crop = fitted[fitted.obs["truth"].isin(["D0"])].copy()
    st.tl.transfer_domains(crop, fitted, key_added="again")
    assert (crop.obs["again"].astype(str) == crop.obs["domain"].astype(str)).mean() > 0.9


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_each_section_has_its_own_kind_of_values(steps):
    adata = st.datasets.simulate(600, 4, n_sections=3, n_genes=80)
    parts = [adata[adata.obs["section"] == name].copy() for name in ("S0", "S1", "S2")]
    with others_may_warn():
        for step in (lambda a: sc.pp.normalize_total(a, target_sum=1e4), sc.pp.log1p, sc.pp.scale)[:steps]:
            step(parts[1])
    mixed = ad.concat(parts)
    assert ari(domains(adata, library_key="section"), domains(mixed, library_key="section")) > 0.9
    kind = ["normalized", "logged", "scaled"][steps - 1]
    assert list(diagnostics(mixed, "batches")["input_kind"]) == ["counts", kind, "counts"]
    st.tl.svg_ig(mixed, max_units=50)
    assert adata.var["marker_of"][mixed.uns["svg_ig"]["names"]["0"][:4]].nunique(dropna=False) == 1


def test_cell_types_are_not_corrected_so_a_disease_stays(real):
    with others_may_warn():
        adata = ad.read_h5ad(real / "imc_diabetes_cohort_types.h5ad")
    adata = adata[adata.obs["section"].cat.codes % 4 == 0].copy()
    adata.obsm["types"] = adata.X.toarray()
    domains(adata, 6, use_rep="types", library_key="section")
    assert not diagnostics(adata, "batches")["shift"].any()
    islets = (adata.obs["cell_type"] == "beta").groupby(adata.obs["domain"], observed=True).mean().idxmax()
    shares = (adata.obs["domain"] == islets).groupby(adata.obs["condition"], observed=True).mean()
    assert shares["Long-duration"] < 0.05 * shares["Non-diabetic"]


@given(low=strategy.floats(0, 0.2), width=strategy.floats(0.7, 0.8), shift=strategy.floats(-1, 1))
def test_ranges_are_nested_by_the_smallest_shift(low, width, shift):
    whole = np.linspace(0, 1, 1000)[:, None]
    part = low + width * whole + shift
    found = _nest([part], np.zeros((1, 1)), 100.0, whole, BatchConfig(breadth=(0, 0.1)))[0].item()
    ends = np.quantile(part, [0.05, 0.95]) - [0.05, 0.95]
    assert found == pytest.approx(0 if ends[0] * ends[1] < 0 else min(ends, key=abs), abs=1e-3)


def test_the_leak_is_predicted_from_the_other_batches_alone():
    rng = np.random.default_rng(0)
    along, own = rng.normal(size=(60, 3)), rng.normal(size=(60, 200))
    leak = along @ rng.normal(size=(3, 200))
    leak -= leak.mean(axis=0)
    assert np.mean((_explained_by_composition(leak + own, along) - leak) ** 2) < 0.1
    assert not _explained_by_composition(own, along).any()
