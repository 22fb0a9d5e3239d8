"""Fits inside batch jobs and containers."""

import os
import sys

import anndata as ad
import pandas as pd
import pytest
from helpers import domains, others_may_warn, posix_only, run

from stdyer import _limits
from stdyer.train._runner import Runner


@posix_only
def test_each_slurm_task_writes_its_own_result_and_keeps_the_files_mode(adata, tmp_path):
    adata.obs.index = adata.obs.index.astype("string")
    with (
        ad.settings.override(allow_write_nullable_strings=True),
        pd.option_context("future.infer_string", True),
        others_may_warn(),
    ):
        adata.write_h5ad(tmp_path / "in.h5ad")
    (tmp_path / "out.h5ad").touch(0o600)
    task = {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "2", "SLURM_LOCALID": "2"}
    arguments = ["run", "in.h5ad", "-o", "out.h5ad", "--n-domains=3", "--overwrite"]
    done = run(sys.executable, "-m", "stdyer", *arguments, cwd=tmp_path, env=os.environ | task)
    assert done.returncode == 0, done.stderr
    assert ad.read_h5ad(tmp_path / "out.h5ad").obs["domain"].nunique() == 3
    assert (tmp_path / "out.h5ad").stat().st_mode & 0o777 == 0o600


@posix_only
def test_sigterm_in_training_is_a_failure():
    script = """
import os, signal, stdyer as st
st.train.StDyerPlan.on_train_batch_end = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
st.tl.spatial_domains(st.datasets.simulate(300, 3), 3)
"""
    assert run(sys.executable, "-c", script).returncode == 143


def test_slurm_gives_the_devices_that_were_asked_for_or_an_error(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    strategy = Runner("cpu", devices=4).trainer.strategy
    assert (strategy.world_size, strategy.cluster_environment.creates_processes_externally) == (4, False)
    monkeypatch.setenv("SLURM_NTASKS", "2")
    with pytest.raises(ValueError, match="ntasks-per-node"):
        Runner("cpu", devices=4)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "900000",
                "job/memory.current": "800000",
                "job/memory.stat": "inactive_file 50000",
                "job/step/memory.max": "max",
            },
        ),
        ("3:cpu:/\n2:memory:/job", {"memory/memory.limit_in_bytes": "200000", "memory/memory.usage_in_bytes": "50000"}),
    ],
)
def test_the_limit_of_a_container_counts(adata, tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_limits, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(_limits, "_ROOT", tmp_path)
    assert _limits.available_under_limits() == 150_000
    with pytest.raises(MemoryError, match="900 units"):
        domains(adata)
