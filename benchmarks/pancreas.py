"""Islets without rims, and the agreement of seeds, on a Xenium section of a pancreas that has no annotation."""

from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from common import ari, in_workers, parser, show
from sklearn.metrics import f1_score

import stdyer as st

HORMONES = ["INS", "GCG", "SST", "CHGA", "SCGN", "PCSK2", "PPY"]


def endocrine_cells(adata: ad.AnnData) -> np.ndarray:
    totals = np.ravel(adata.X.sum(axis=1))
    return (np.ravel(adata[:, HORMONES].X.sum(axis=1)) > 0.3 * totals) & (totals >= 10)


def fit(folder: Path, job: tuple[int, int]) -> dict[str, Any]:
    asked, seed = job
    adata = ad.read_h5ad(folder / "xenium_pancreas.h5ad")
    st.tl.spatial_domains(adata, asked or None, rng=seed, progress=False)
    st.tl.svg_ig(adata, max_units=50)
    labels, top = adata.obs["domain"], adata.uns["svg_ig"]["names"]
    islets = [name for name in labels.cat.categories if set(top[name][:3]) & set(HORMONES)]
    f1 = f1_score(endocrine_cells(adata), labels.isin(islets))
    return {"asked": asked, "n_domains": labels.nunique(), "islet_f1": f1, "labels": labels}


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    runs = in_workers(partial(fit, args.data), product([0, 15, 25], range(args.seeds)))
    free = [labels for run in runs if (labels := run.pop("labels")) is not None and not run["asked"]]
    show("By the number asked for; 0 is none", pd.DataFrame(runs).groupby("asked").agg(["mean", "min", "max"]))
    show("ARI between seeds, with no number", pd.Series([ari(*pair) for pair in combinations(free, 2)]).describe())
