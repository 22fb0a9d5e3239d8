import errno
import os
import sys

import anndata as ad
import numpy as np
import pytest
import spatialdata as sd
from helpers import ari, as_spatialdata, others_may_warn, posix_only, run

import stdyer as st
from stdyer.cli import _stores


def write(adata, path):
    with others_may_warn():
        getattr(adata, f"write_{path.suffix[1:]}")(path)


def read(path):
    with others_may_warn():
        return getattr(ad, f"read_{path.suffix[1:]}")(path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("source", "output"), [("h5ad", "h5ad"), ("zarr", "zarr"), ("h5ad", "zarr"), ("zarr", "h5ad")])
def test_run_keeps_everything_and_adds_the_results(stdyer, adata, tmp_path, capsys, source, output):
    adata.raw = adata.copy()
    adata.layers["dense"], adata.obsp["graph"], adata.uns["note"] = adata.X.toarray(), adata.X @ adata.X.T, {"a": 1}
    source, output = tmp_path / f"in.{source}", tmp_path / f"out [1].{output}"
    write(adata, source)
    assert stdyer("run", source, "-o", output, "--n-domains", 4, "--markers", "--plot", "a.png") == 0
    result = read(output)
    assert ari(adata.obs["truth"], result.obs["domain"]) > 0.85
    for ours, theirs in ((result.X, adata.X), (result.raw.X, adata.X), (result.obsp["graph"], adata.obsp["graph"])):
        assert (ours != theirs).nnz == 0
    np.testing.assert_array_equal(result.layers["dense"], adata.layers["dense"])
    assert result.uns["note"] == {"a": 1}
    assert result.uns["svg_ig"]["names"]["0"][0] in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {source.name, output.name, "a.png"}


def test_run_on_a_spatialdata_store(stdyer, adata, tmp_path):
    with others_may_warn():
        as_spatialdata(adata).write(tmp_path / "in.zarr")
    assert "cannot hold" in stdyer("run", "in.zarr", "-o", "out.h5ad")
    for n_domains in (4, 3):
        assert stdyer("run", "in.zarr", "-o", "out.zarr", "--n-domains", n_domains, "--overwrite") == 0
        with others_may_warn():
            result = sd.read_zarr(tmp_path / "out.zarr")
        assert result["table"].obs["domain"].nunique() == n_domains
    assert len(result["S0"]) == 900
    assert len(st.pl.history(result)) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.h5ad -o old.h5ad", "--overwrite"),
        ("in.h5ad -o out.csv", "must end in"),
        ("in.h5ad -o nowhere/out.h5ad", "Cannot write"),
        ("in.h5ad -o folder.zarr --overwrite", "not a zarr store"),
        ("in.h5ad -o out.h5ad --plot a.txt", "must end in"),
        ("folder.zarr -o folder.zarr/out.h5ad", "inside one another"),
        ("old.h5ad -o out.h5ad", "neither"),
        ("in.h5ad -o out.h5ad --layer counts", "--layer counts"),
        ("in.h5ad -o out.h5ad --n-domains 1", "--n-domains"),
        ("in.h5ad -o out.h5ad --devices 0", "devices"),
    ],
)
def test_a_mistake_gives_one_line(stdyer, adata, tmp_path, arguments, message):
    write(adata, tmp_path / "in.h5ad")
    (tmp_path / "old.h5ad").write_text("old")
    (tmp_path / "folder.zarr").mkdir()
    before = contents(tmp_path)
    line = stdyer("run", *arguments.split())
    assert message in line
    assert "\n" not in line
    assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_a_failed_write_leaves_the_earlier_output(stdyer, adata, tmp_path, monkeypatch, suffix):
    for name in ("in", "out"):
        write(adata, tmp_path / f"{name}.{suffix}")
    before = contents(tmp_path)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(_stores, "write_elem", full)
    assert "No space left" in stdyer("run", f"in.{suffix}", "-o", f"out.{suffix}", "--n-domains", 4, "--overwrite")
    assert contents(tmp_path) == before


@posix_only
@pytest.mark.parametrize("fault", ["killed", "file size limit"])
def test_a_broken_off_process_leaves_the_earlier_output(adata, tmp_path, fault):
    for name in ("in", "out"):
        write(adata, tmp_path / f"{name}.h5ad")
    before = contents(tmp_path)
    script = "import os; from stdyer.cli import _stores, main; "
    if fault == "killed":
        script += "_stores.write_elem = lambda *_: os.kill(os.getpid(), 9); "
    else:
        limit = (tmp_path / "in.h5ad").stat().st_size + 20_000
        script += f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit})); "
    arguments = ["run", "in.h5ad", "-o", "out.h5ad", "--n-domains=4", "--overwrite"]
    done = run(sys.executable, "-c", script + "main()", *arguments, cwd=tmp_path)
    assert done.returncode == (-9 if fault == "killed" else 1), done.stderr
    assert "Traceback" not in done.stderr
    assert before.items() <= contents(tmp_path).items()


@posix_only
def test_under_torchrun_one_rank_writes(adata, tmp_path):
    write(adata, tmp_path / "in.h5ad")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = ["run", "in.h5ad", "-o", "out.h5ad", "--n-domains=4", "--accelerator=cpu"]
    done = run(*launcher, "--master-port=29617", "-m", "stdyer", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Wrote out.h5ad") == 1
    assert ari(adata.obs["truth"], read(tmp_path / "out.h5ad").obs["domain"]) > 0.85


def test_help_imports_nothing_heavy():
    done = run(sys.executable, "-X", "importtime", "-m", "stdyer", "run", "--help")
    assert "--n-domains" in done.stdout
    assert "numpy" not in done.stderr


def test_demo(stdyer, tmp_path, capsys):
    assert stdyer("demo") == 0
    assert (tmp_path / "stdyer-demo.png").stat().st_size > 50_000
    assert "simulated domains: 0.9" in capsys.readouterr().err


def test_work_on_a_result_does_not_wait_for_the_libraries_of_a_fit(fitted, tmp_path):
    write(fitted, tmp_path / "in.h5ad")
    script = """
import sys, stdyer as st
adata = st.io.read("in.h5ad")
st.tl.cut_domains(adata, 2), st.tl.compare_domains, st.tl.domain_instances(adata)
st.pl.domains(adata), st.pl.domain_tree(adata), st.io.write_report(adata, "a.html")
print({"torch", "scvi", "squidpy", "scanpy"} & set(sys.modules))
"""
    done = run(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"MPLBACKEND": "agg"})
    assert done.stdout.strip() == "set()", done.stderr
