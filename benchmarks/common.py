"""What the benchmarks share: the panel, scoring, and worker processes."""

import argparse
import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score, roc_auc_score

logging.getLogger("stdyer").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", "In this cohort|The batch effect of|Variable names are not")


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the folder with panel.csv and the sections")
    arguments.add_argument("--seeds", type=int, default=5)
    return arguments


def panel(folder: Path) -> pd.DataFrame:
    """The sections of both panels, and in `panel` which each belongs to."""
    files = {"first": "panel.csv", "wide": "panel_wide.csv"}
    return pd.concat([pd.read_csv(folder / file, index_col="file").assign(panel=name) for name, file in files.items()])


@cache
def _read(path: Path) -> ad.AnnData:
    adata = ad.read_h5ad(path)
    if adata.n_vars and path.stem.endswith(("_pcs", "_pcs200", "_types")):  # X holds components or cell types.
        values = sp.csr_matrix(adata.X[:, :100]).toarray()
        return ad.AnnData(obs=adata.obs, obsm={"spatial": adata.obsm["spatial"], "X_pca": values})
    return adata


def load(folder: Path, *files: str) -> tuple[ad.AnnData, pd.Series]:
    """One section or several, and apart from it the annotation, which no method may see."""
    sections = {file: _read(folder / f"{file}.h5ad") for file in files}
    adata = ad.concat(sections, label="section", index_unique="-")
    annotation = adata.obs["annotation"]
    adata.obs = adata.obs[["section"]]
    return adata, annotation


def source(adata: ad.AnnData) -> dict[str, Any]:
    return {} if adata.n_vars else {"use_rep": "X_pca"}


def ari(annotation: pd.Series, labels: Any, score: Callable[..., float] = adjusted_rand_score) -> float:
    known = annotation.notna().to_numpy()
    return score(annotation[known], np.asarray(labels)[known])


def auroc(annotation: pd.Series, labels: pd.Series, confidence: pd.Series) -> float:
    """How well confidence tells right from wrong labels, after matching domains and annotation one to one."""
    overlap = pd.crosstab(labels, annotation)
    rows, columns = linear_sum_assignment(overlap, maximize=True)
    matched = labels.astype(str).map(dict(zip(overlap.index[rows], overlap.columns[columns], strict=True)))
    known = annotation.notna()
    return roc_auc_score((matched == annotation.astype(str))[known], confidence[known])


def best_f1(members: Any, labels: Any) -> float:
    """The F1 score of the domain that best matches one planted domain."""
    overlap = pd.crosstab(np.asarray(labels), np.asarray(members))
    return (2 * overlap[True] / (overlap.sum(axis=1) + overlap[True].sum())).max()


def in_workers(function: Callable[[Any], Any], jobs: Iterable[Any]) -> list[Any]:
    """One single-threaded process for each core, which is faster than one fit at a time."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, jobs))


def by_group(runs: pd.DataFrame, column: str, groups: pd.Series, over_seeds: str = "mean") -> pd.DataFrame:
    """Variants by groups: over seeds, then within each group, and in a last column over the groups."""
    files = runs.groupby(["variant", "file"], sort=False)[column].agg(over_seeds).unstack()
    files = files.loc[runs["variant"].unique(), runs["file"].unique()]
    table = files.T.groupby(groups, sort=False).mean().T
    return table.assign(mean=table.mean(axis=1, skipna=False))


def show(title: str, table: pd.DataFrame | pd.Series) -> None:
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)
