import gc
import os
import random
import signal
import sys
import weakref

import anndata as ad
import numpy as np
import pandas as pd
import psutil
import pytest
import scanpy as sc
import squidpy as sq
import torch
from helpers import QUICK, ari, best_f1, domains, keys, others_may_warn, run
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import stdyer as st
from stdyer.train import StDyerPlan


def test_the_result_has_the_documented_fields(fitted):
    labels, probabilities = fitted.obs["domain"], fitted.obsm["domain_probabilities"]
    assert list(labels.cat.categories) == ["0", "1", "2", "3"]
    assert labels.value_counts(sort=False).is_monotonic_decreasing
    assert ari(fitted.obs["truth"], labels) > 0.85
    np.testing.assert_array_equal(probabilities.argmax(axis=1), labels.cat.codes)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert fitted.obsm["X_domain"].shape == (900, 16)
    assert fitted.uns["domain"]["params"]["input_kind"] == "counts"
    assert set(fitted.uns["domain"]["history"]["stage"]) == {1, 2, 3}


def test_confidence_is_low_where_labels_are_wrong(fitted):
    truth = fitted.obs["truth"]
    right = truth.groupby(fitted.obs["domain"], observed=True).transform(lambda own: own.mode()[0]) == truth
    assert fitted.obs["domain_confidence"].between(0, 1).all()
    assert roc_auc_score(right, fitted.obs["domain_confidence"]) > 0.85


def test_a_seed_repeats_and_nothing_else_changes(adata, fitted):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    before, original = states(), adata.copy()
    domains(adata)
    assert states() == before
    np.testing.assert_array_equal(adata.obsm["X_domain"], fitted.obsm["X_domain"])
    for part in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(adata.X, part), getattr(original.X, part))
    np.testing.assert_array_equal(adata.obsm["spatial"], original.obsm["spatial"])
    pd.testing.assert_frame_equal(adata.var, original.var)
    domains(adata, rng=np.random.default_rng(99))
    assert not np.array_equal(adata.obsm["X_domain"], fitted.obsm["X_domain"])


def test_copy_leaves_the_input_alone(adata):
    before = keys(adata)
    result = st.tl.spatial_domains(adata, 4, key_added="niche", copy=True, **QUICK)
    assert keys(adata) == before
    assert {"niche", "niche_confidence"} <= set(result.obs)


def test_import_is_light_and_a_fit_is_quiet(tmp_path):
    script = """
import logging, os, sys
environment = dict(os.environ)
import stdyer as st
assert not {"torch", "scvi", "squidpy", "anndata", "matplotlib"} & set(sys.modules)
assert environment == dict(os.environ) and not logging.root.handlers
st.tl.spatial_domains(st.datasets.simulate(500, 3), 3)
"""
    slurm = {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "2", "SLURM_LOCALID": "2"}
    done = run(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | slurm)
    assert done.returncode == 0, done.stderr
    assert done.stdout == ""
    assert [line.split()[0] for line in done.stderr.splitlines()] == ["stdyer:"] * 3
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "paper", "rounds": (8, 4, 4)},
        {"preset": "paper", "rounds": (8, 4, 4), "start": "mixture"},
        {"dynamic_graph": "nearest", "rewire_encoder": True},
        {"dynamic_graph": "soft", "attention": False},
        {"dynamic_graph": "fixed", "neighbor_weight": 0, "refinement": "none"},
        {"radius": 22.0},
        {"n_neighbors": np.int64(10), "max_training_units": 400},
        {"method": "srdgn"},
        {"method": "srdgn", "radius": 22.0, "start": "mixture"},
    ],
    ids=str,
)
def test_other_settings_find_the_domains(adata, options):
    assert ari(adata.obs["truth"], domains(adata, **options)) > 0.6


def test_the_prior_follows_the_labels():
    adata = st.datasets.simulate(900, 3, rare_share=0.1)
    labels = domains(adata, 3, rounds=(1, 1, 4))
    prior = np.sort(adata.uns["domain"]["model"]["module.domain_prior"])
    shares = np.sort(np.bincount(labels)) / 900
    np.testing.assert_allclose(prior, shares + (1 / 3 - shares) * 0.9**4, atol=0.01)


@pytest.mark.parametrize("fault", ["nan", "interrupt"])
def test_a_failed_fit_writes_nothing(adata, monkeypatch, fault):
    original = StDyerPlan.loss_terms

    def faulty(plan, batch):
        if fault == "interrupt":
            raise KeyboardInterrupt
        return {"loss": original(plan, batch)["loss"] * torch.nan}

    monkeypatch.setattr(StDyerPlan, "loss_terms", faulty)
    before, handler = keys(adata), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else FloatingPointError):
        domains(adata)
    assert keys(adata) == before
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_second_fit_removes_what_is_stale(fitted):
    st.tl.svg_ig(fitted, max_units=10)
    st.tl.domain_shapes(fitted)
    domains(fitted, 3)
    assert len(fitted.uns["domain_colors"]) == 3
    assert not [name for part in keys(fitted) for name in part if "svg_ig" in name or "border" in name]


@pytest.mark.parametrize("container", ["memory", "view", "lazy"])
def test_the_users_own_domains_are_kept(adata, tmp_path, container):
    truth = adata.obs["truth"].to_numpy()
    adata.obs["domain"], adata.obs["domain_old1"] = adata.obs["truth"], 1
    adata.uns |= {"domain": "cortex", "domain_colors": ["red", "green", "blue", "black"]}
    with others_may_warn():
        adata.write_zarr(tmp_path / "a.zarr")
        data = {"memory": adata, "view": adata[:], "lazy": ad.experimental.read_lazy(tmp_path / "a.zarr")}[container]
    with pytest.warns(Warning) as caught:
        domains(data)
    assert any("kept as 'domain_old2'" in str(warning.message) for warning in caught)
    np.testing.assert_array_equal(np.asarray(data.obs["domain_old2"]), truth)
    assert (np.asarray(data.obs["domain_old1"]) == 1).all()
    assert data.uns["domain_old2"] == "cortex"
    assert list(data.uns["domain_old2_colors"]) == ["red", "green", "blue", "black"]


def test_an_earlier_result_is_replaced_also_after_concatenation(fitted):
    joined = ad.concat([fitted[:450], fitted[450:]])
    domains(joined, 3)
    assert not [name for part in keys(joined) for name in part if "_old" in name]


def test_large_data_is_fitted_on_samples_and_labelled_in_full():
    adata = st.datasets.simulate(120_000, 5, pattern="blobs", n_genes=60, depth=60, rare_share=0.003)
    labels = domains(adata, 5, steps_per_round=30)
    assert ari(adata.obs["truth"], labels) > 0.95
    assert best_f1(adata.obs["truth"] == "D4", labels) > 0.8


def test_what_cannot_fit_is_refused_at_once(adata, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(MemoryError, match="900 units"):
        domains(adata)


def test_twenty_fits_keep_no_memory():
    sizes = []
    for seed in range(20):
        adata = st.datasets.simulate(1500, 3, n_genes=60, rng=seed)
        domains(adata, 3, steps_per_round=2)
        alive = weakref.ref(adata)
        del adata
        gc.collect()
        assert alive() is None
        sizes.append(psutil.Process().memory_info().rss)
    assert not [item for item in gc.get_objects() if type(item) is StDyerPlan]
    assert sizes[-1] - sizes[4] < 20e6


def test_scanpy_and_squidpy_run_on_the_result(fitted):
    first = fitted.obs.loc[fitted.obs["truth"] == "D0", "domain"].mode()[0]
    fitted.uns["iroot"] = int(fitted.obsm["spatial"][:, 1].argmin())
    with others_may_warn():
        sc.pp.neighbors(fitted, use_rep="X_domain")
        sc.tl.paga(fitted, "domain")
        sc.tl.diffmap(fitted)
        sc.tl.dpt(fitted)
        sq.gr.spatial_neighbors_knn(fitted)
        enrichment = sq.gr.nhood_enrichment(fitted, "domain", n_perms=20, copy=True, show_progress_bar=False)[0]
    assert fitted.obs.groupby("domain", observed=True)["dpt_pseudotime"].mean().idxmin() == first
    assert fitted.uns["paga"]["connectivities"].shape == (4, 4)
    assert (np.diag(enrichment) > 5).all()


def test_pseudotime_on_the_embedding_follows_the_cortical_layers(real):
    adata = ad.read_h5ad(real / "dlpfc_151673.h5ad")
    adata = adata[adata.obs["annotation"].notna()].copy()
    st.tl.spatial_domains(adata, 7)
    depth = pd.factorize(adata.obs["annotation"].astype(str), sort=True)[0]
    adata.uns["iroot"] = int(np.flatnonzero(depth == 0)[0])
    with others_may_warn():
        sc.pp.neighbors(adata, use_rep="X_domain")
        sc.tl.diffmap(adata)
        sc.tl.dpt(adata)
    assert spearmanr(adata.obs["dpt_pseudotime"], depth).statistic > 0.85


@pytest.mark.parametrize(
    ("file", "n_domains", "options", "at_least"),
    [
        ("dlpfc_151673", 7, {}, 0.55),
        ("osmfish_sscortex", 11, {}, 0.68),
        ("osmfish_sscortex", 11, {"method": "srdgn"}, 0.6),
        ("mob_st_rep12", 4, {}, 0.5),
        ("brca_visium_pcs", 20, {"use_rep": "X_pca"}, 0.56),
    ],
)
def test_real_sections(real, file, n_domains, options, at_least):
    with others_may_warn():
        adata = ad.read_h5ad(real / f"{file}.h5ad")
    st.tl.spatial_domains(adata, n_domains, **options)
    assert ari(adata.obs["annotation"], adata.obs["domain"]) > at_least
