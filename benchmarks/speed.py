"""Time and peak memory from counts to labels. Each tool runs warm, in a process of its own, under a time cap.

An input is the name of a file in the folder, or KIND:UNITS with one of these kinds:
  cells   simulated, 300 genes, 10 domains, one of which covers 0.2%
  genes   the same with 18,000 sparse genes
  cohort  the same as "cells", in sections of 10,000
  tiled   a real section of 351 genes, tiled, with its counts thinned anew for each tile
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import pkgutil
import runpy
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import anndata as ad
import numpy as np
import pandas as pd
import psutil
import scipy.sparse as sp
from common import ari, best_f1, load, panel, show

import stdyer as st

PEERS = ["cellcharter", "nichepca", "banksy"]
TOOLS = ["stdyer", "backed", "model", "cli", "no_number", "guided", "srdgn", "other", "other_cli", "baseline", *PEERS]
STAGES = {
    "graph": "stdyer._preparation.build_graph",
    "prepare": "stdyer._pipeline.prepare",
    "mixtures": "stdyer._preparation.cluster_factors",
    "train": "stdyer._networks.StDyerNetwork.fit",
}


def make_input(name: str, folder: Path) -> ad.AnnData:
    if ":" not in name and name not in panel(folder).index:
        adata = ad.read_h5ad(folder / f"{name}.h5ad")
        if name.endswith("_types"):
            return ad.AnnData(obs=adata.obs[["section", "cell_type"]], obsm=adata.obsm, uns={"n_domains": 10})
        adata.obs, adata.uns = pd.DataFrame({"section": "all"}, adata.obs_names, dtype="category"), {"n_domains": 10}
        return adata
    if ":" not in name:
        adata, annotation = load(folder, name)
        adata.obs["truth"] = annotation
        adata.uns |= {"n_domains": int(panel(folder)["n_domains"][name]), "on_spots": name.startswith("dlpfc")}
        return adata
    kind, size = name.split(":")
    n_units = int(float(size))
    if kind == "tiled":
        adata = tiled(ad.read_h5ad(folder / "seqfish_embryo2.h5ad"), n_units)
    else:
        n_sections = n_units // 10_000 if kind == "cohort" else 1
        genes = {"n_genes": 18_000, "depth": 300} if kind == "genes" else {"n_genes": 300}
        rare_share = 0.002 if n_sections == 1 and n_units >= 20_000 else 0
        adata = st.datasets.simulate(
            n_units // n_sections, 10, pattern="blobs", n_sections=n_sections, rare_share=rare_share, **genes
        )
    adata.uns["n_domains"] = 10
    return adata


def tiled(tile: ad.AnnData, n_units: int) -> ad.AnnData:
    rng = np.random.default_rng(0)
    counts, points = sp.csr_matrix(tile.X), tile.obsm["spatial"][:, :2].astype(float)
    n_tiles = -(-n_units // tile.n_obs)
    parts, positions = [], []
    for number in range(n_tiles):
        part = counts.astype(np.float32)
        part.data[:] = rng.binomial(counts.data.astype(int), 0.5)
        part.eliminate_zeros()
        parts.append(part[: n_units - number * tile.n_obs])
        positions.append(points + np.ptp(points, axis=0) * divmod(number, int(np.ceil(n_tiles**0.5))))
    adata = ad.AnnData(sp.vstack(parts, format="csr"), obsm={"spatial": np.concatenate(positions)[:n_units]})
    adata.obs["section"] = pd.Categorical.from_codes(np.zeros(n_units, int), ["all"])
    return adata


def inputs(adata: ad.AnnData) -> dict[str, str]:
    return {"library_key": "section"} | (
        {} if adata.n_vars else {"use_rep": "X_pca" if "X_pca" in adata.obsm else "cell_type"}
    )


def labeller(tool: str, args: argparse.Namespace) -> Callable[[ad.AnnData, int], Any]:
    def function(adata: ad.AnnData, n_domains: int) -> Any:
        method, number = "srdgn" if tool == "srdgn" else "stdyer", None if tool == "no_number" else n_domains
        options = inputs(adata) | ({"labels_key": "drawn"} if "drawn" in adata.obs else {})
        st.tl.spatial_domains(adata, number, method=method, accelerator=args.accelerator, **options)
        return adata.obs["domain"]

    def model(adata: ad.AnnData, n_domains: int) -> Any:
        st.model.StDyer.setup_anndata(adata, **inputs(adata))
        fitted = st.model.StDyer(adata, n_domains)
        fitted.train(accelerator=args.accelerator)
        return fitted.predict()

    if tool == "baseline":
        script = runpy.run_path(str(args.data.parent / "baseline.py"))
        return lambda adata, n_domains: script["cluster"](script["embed"](adata), n_domains, 0)
    if tool in PEERS:
        import peers

        return getattr(peers, tool)
    return model if tool == "model" else function


@contextlib.contextmanager
def measured(result: dict[str, float], name: str = "seconds") -> Iterator[None]:
    started = time.perf_counter()
    yield
    result[name] = time.perf_counter() - started


@contextlib.contextmanager
def peak_memory(result: dict[str, float]) -> Iterator[None]:
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    result |= {"extra_gb": (max(samples) - samples[0]) / 1e9, "total_gb": max(samples) / 1e9}


def timed_stages(stack: contextlib.ExitStack, result: dict[str, float]) -> None:
    for name, target in STAGES.items():
        stack.enter_context(mock.patch(target, measured(result, name)(pkgutil.resolve_name(target))))


def commands(path: Path, with_downstream: bool) -> dict[str, float]:
    """Each in a new process, with its imports and its output."""
    adata, fitted = ad.read_h5ad(path, backed="r"), path.with_name("fitted.h5ad")
    keys = [f"--{name.replace('_', '-')}={value}" for name, value in inputs(adata).items()]
    lines = {"seconds": ["run", path, "-o", fitted, f"--n-domains={adata.uns['n_domains']}", *keys]}
    if with_downstream:
        lines["transfer"] = ["transfer", path, "--reference", fitted, "-o", path.with_name("new.h5ad"), *keys]
        lines["cut"] = ["cut", fitted, "--n-domains=20", "-o", path.with_name("cut.h5ad")]
        lines["report"] = ["report", fitted, "-o", path.with_name("report.html")]
        if "group" in adata.obs:
            lines["compare"] = ["compare", fitted, "--condition=group", "--sample-key=section"]
    result: dict[str, float] = {}
    for name, line in lines.items():
        with measured(result, name):
            subprocess.run([sys.executable, "-m", "stdyer", *line, "--overwrite"], check=True, capture_output=True)
    return result


def run_tool(tool: str, path: Path, args: argparse.Namespace, pipe: Any) -> None:
    warnings.simplefilter("ignore")
    result: dict[str, float] = {}
    if tool.endswith("cli"):
        pipe.send("ready")
        return pipe.send(commands(path, args.downstream and tool == "cli"))

    with (
        contextlib.chdir(path.parent),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        label = labeller(tool, args)
        # Large enough to compile what scanpy's approximate neighbours need.
        label(st.datasets.simulate(9000 if tool == "nichepca" else 1000), 6)
        adata = ad.read_h5ad(path, backed="r" if tool == "backed" else None)
        adata.var_names = np.arange(adata.n_vars).astype(str)
        truth = adata.obs.pop("truth") if "truth" in adata.obs else None
        if tool == "guided":  # Ten labels for each domain of an unguided fit, which only has to take the same time.
            found = label(adata.copy(), int(adata.uns["n_domains"]))
            adata.obs["drawn"] = found.sample(frac=1, random_state=0).groupby(found, observed=True).head(10)
        pipe.send("ready")
        with contextlib.ExitStack() as stack:
            if tool in ("stdyer", "backed"):
                timed_stages(stack, result)
            with peak_memory(result), measured(result):
                labels = label(adata, int(adata.uns["n_domains"]))
        if "train" in result:
            result["label"] = result["seconds"] - result["train"] - result["mixtures"] - result["prepare"]
            result["features"] = result.pop("prepare") - result["graph"]
        if truth is not None:
            result |= {"ari": ari(truth, labels), "last_domain_f1": best_f1(truth == truth.cat.categories[-1], labels)}
        if tool == "stdyer" and args.downstream:
            downstream(adata, result)
    pipe.send(result)


def downstream(adata: ad.AnnData, result: dict[str, float]) -> None:
    if adata.n_vars:
        with measured(result, "svg_ig"):
            st.tl.svg_ig(adata)
    draw = st.pl.domains
    with measured(result, "plot"):
        np.ravel(draw(adata))[0].figure.savefig("plot.png", dpi=200)
    with measured(result, "shapes"):
        st.tl.domain_shapes(adata)
    for name, function in {
        "instances": st.tl.domain_instances,
        "contacts": st.tl.domain_contacts,
        "distance": partial(st.tl.distance_to_domain, domain="0"),
        "gradient": partial(st.pl.gradient, domain="0", features="domain_confidence"),
        "transfer": partial(st.tl.transfer_domains, reference=adata, key_added="again", **inputs(adata)),
        "cut": partial(st.tl.cut_domains, n_domains=20),
        "report": partial(st.io.write_report, path="report.html"),
    }.items():
        with measured(result, name):
            function(adata)
    result["report_mb"] = Path("report.html").stat().st_size / 1e6
    if "group" in adata.obs:
        with measured(result, "compare"):
            st.tl.compare_domains(adata, "group", sample_key="section")
    with measured(result, "metrics"):
        st.metrics.evaluate(adata)


def write_input(name: str, folder: Path, path: Path) -> None:
    adata = make_input(name, folder)
    if adata.obs["section"].nunique() > 3:
        adata.obs["group"] = adata.obs["section"].cat.codes % 2
    adata.write_h5ad(path)


def capped(tool: str, path: Path, args: argparse.Namespace) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_tool, args=(tool, path, args, sender))
    code = [str(args.other / "src")] if tool.startswith("other") else []
    with mock.patch("sys.path", code + sys.path), mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(code)):
        process.start()
    sender.close()
    try:
        receiver.recv()
        return receiver.recv() if receiver.poll(args.cap) else {"note": f"over {args.cap:.0f} s"}
    except EOFError:
        process.join()
        return {"note": f"ended with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument(
        "data", type=lambda name: Path(name).resolve(), help="the panel's folder; baseline.py lies beside it"
    )
    arguments.add_argument("--inputs", nargs="+", default=["dlpfc_151673", "cells:1e5", "tiled:1.4e5", "cells:1e6"])
    arguments.add_argument("--tools", nargs="+", default=["stdyer", "baseline", *PEERS], choices=TOOLS)
    arguments.add_argument("--other", type=lambda name: Path(name).resolve(), help='a checkout for the tools "other*"')
    arguments.add_argument("--repeats", type=int, default=1, help="the tools take turns, and medians are shown")
    arguments.add_argument("--cap", type=float, default=300, help="seconds that one run may take")
    arguments.add_argument("--accelerator", default="cpu")
    arguments.add_argument("--downstream", action="store_true", help="time what follows a fit too")
    args = arguments.parse_args()
    for name in args.inputs:
        with TemporaryDirectory() as scratch:
            path = Path(scratch) / "input.h5ad"
            writer = multiprocessing.get_context("spawn").Process(target=write_input, args=(name, args.data, path))
            writer.start()
            writer.join()
            tools = args.tools * args.repeats
            runs = pd.DataFrame([capped(tool, path, args) for tool in tools], tools).groupby(level=0, sort=False)
            show(name, runs.median(numeric_only=True).combine_first(runs.first())[runs.obj.columns])


if __name__ == "__main__":
    main()
