import os
import sys

import numpy as np
import pytest
import torch
from helpers import QUICK, ari, domains, posix_only, run

import stdyer as st


def trained(kind, adata, **options):
    kind.setup_anndata(adata, **options)
    model = kind(adata, n_domains=4, **QUICK)
    model.train()
    return model


def test_the_class_gives_the_labels_of_the_function(adata, fitted):
    model = trained(st.model.StDyer, adata)
    np.testing.assert_array_equal(model.predict(), fitted.obs["domain"].cat.codes)
    np.testing.assert_array_equal(model.get_latent_representation(), fitted.obsm["X_domain"])
    np.testing.assert_array_equal(model.get_confidence(), fitted.obs["domain_confidence"])
    assert model.summary_stats.n_vars == adata.n_vars
    assert len(model.history["loss"]) == 40


def test_a_model_tells_the_number_that_it_chose(adata):
    st.model.StDyer.setup_anndata(adata)
    model = st.model.StDyer(adata, **QUICK)
    for _ in range(2):
        model.train()
        evidence = model.n_domains_evidence
        assert model.n_domains == evidence["n_domains"][evidence["score"].idxmax()] == model.predict().max() + 1


@pytest.mark.parametrize("kind", ["StDyer", "SRDGN"])
def test_a_reloaded_model_predicts_the_same(tmp_path, kind):
    kind = getattr(st.model, kind)
    adata = st.datasets.simulate(400, 4, n_sections=2, n_genes=60)
    model = trained(kind, adata, library_key="section")
    model.save(tmp_path / "model")
    for loaded, data in ((kind.load(tmp_path / "model", adata), None), (kind.load(tmp_path / "model"), adata[:, ::-1])):
        np.testing.assert_allclose(loaded.predict(data, soft=True), model.predict(soft=True), atol=1e-4)
        np.testing.assert_allclose(loaded.get_confidence(data), model.get_confidence(), atol=1e-4)
    with pytest.raises(FileExistsError, match="overwrite"):
        model.save(tmp_path / "model")
    model.save(tmp_path / "model", overwrite=True)
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["model.npz"]


def test_an_untrained_model_says_so(adata):
    st.model.StDyer.setup_anndata(adata)
    with pytest.raises(RuntimeError, match="untrained"):
        st.model.StDyer(adata, 4).predict()


def test_denoised_markers_follow_their_domain_better_than_counts(adata):
    gene = adata.var_names[adata.var["marker_of"] == "D1"][0]
    denoised = trained(st.model.SRDGN, adata).get_normalized_expression(gene_list=[gene])
    inside = adata.obs["truth"] == "D1"
    raw = np.corrcoef(np.log1p(adata[:, gene].X.toarray().ravel()), inside)[0, 1]
    assert np.corrcoef(denoised[gene], inside)[0, 1] > raw + 0.1
    assert denoised.index.equals(adata.obs_names)


_TWO_PROCESSES = """
import os, sys, numpy as np, stdyer as st
from stdyer.train import StDyerPlan

folder, strategy, start = sys.argv[1:]
follow = StDyerPlan._follow_labels

def record(plan, **options):
    follow(plan, **options)
    np.save(f"{folder}/graph{plan.global_rank}.npy", plan.incoming.toarray())

StDyerPlan._follow_labels = record
adata = st.datasets.simulate(900, 4, n_genes=80)
st.tl.spatial_domains(adata, 4, accelerator="cpu", devices=2, strategy=strategy, start=start, steps_per_round=10)
assert adata.uns["domain"]["history"]["loss"].notna().all()
np.save(f"{folder}/labels{os.environ.get('LOCAL_RANK', 0)}.npy", adata.obs["domain"].cat.codes)
"""


@posix_only
@pytest.mark.parametrize(
    ("strategy", "start"), [("ddp", "mixture"), ("ddp_fork", "consensus"), ("ddp_fork", "mixture")]
)
def test_two_processes_agree_and_match_one(adata, tmp_path, strategy, start):
    (tmp_path / "fit.py").write_text(_TWO_PROCESSES)
    done = run(
        sys.executable, "fit.py", tmp_path, strategy, start, cwd=tmp_path, env=os.environ | {"MASTER_ADDR": "127.0.0.1"}
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("stdyer: added") == 1
    np.testing.assert_array_equal(np.load(tmp_path / "graph0.npy"), np.load(tmp_path / "graph1.npy"))
    labels = np.load(tmp_path / "labels0.npy")
    if strategy == "ddp":
        np.testing.assert_array_equal(labels, np.load(tmp_path / "labels1.npy"))
    truth = adata.obs["truth"]
    assert ari(truth, labels) == pytest.approx(ari(truth, domains(adata, start=start)), abs=0.05)
    assert {path.suffix for path in tmp_path.iterdir()} == {".py", ".npy"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("method", ["stdyer", "srdgn"])
def test_the_gpu_agrees_with_the_cpu(adata, method):
    torch.cuda.reset_peak_memory_stats()
    first, second = (st.tl.spatial_domains(adata, 4, method=method, copy=True) for _ in range(2))
    assert torch.cuda.max_memory_allocated() > 0
    np.testing.assert_array_equal(first.obsm["X_domain"], second.obsm["X_domain"])
    st.tl.spatial_domains(adata, 4, method=method, accelerator="cpu")
    assert ari(adata.obs["domain"], first.obs["domain"]) > 0.9
    st.tl.transfer_domains(adata, first, accelerator="cpu")
    assert ari(adata.obs["domain"], first.obs["domain"]) > 0.99
    st.tl.svg_ig(first)
    st.tl.svg_ig(second, accelerator="cpu")
    np.testing.assert_allclose(first.varm["svg_ig"], second.varm["svg_ig"], atol=1e-3)
