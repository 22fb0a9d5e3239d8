"""The batch correction, on cohorts that cross batch effects with differences in composition.

A planted cohort is one section that was dealt into three samples or punched into cores, and then given an effect.
"""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse as sp
from common import ari, in_workers, load, panel, parser, show
from scipy.spatial import KDTree

import stdyer as st

SECTIONS = ["osmfish_sscortex", "dlpfc_151673", "merfish_hypo_m0.09", "baristaseq_visp_2", "simulated"]
EFFECTS = ["none", "shift", "factors", "depth"]
COMPOSITIONS = ["shared", "cropped", "uniform", "lesion 10%", "lesion 40%", "lesion 70%", "cores"]
TUMOURS = ["her2st_B1", "her2st_D1", "her2st_E1", "her2st_G2", "her2st_H1"]
CORE_SIZE = 90


def compose(adata: ad.AnnData, composition: str, rng: np.random.Generator) -> ad.AnnData:
    """Change what the first sample holds, or punch cores from all. `obs["truth"]` follows."""
    obs, points = adata.obs, adata.obsm["spatial"].astype(float)
    first = (obs["section"] == obs["section"].iloc[0]).to_numpy()
    height = points @ rng.normal(size=2)
    if composition == "cropped":
        return adata[~first | (height < np.quantile(height[first], 0.4))].copy()
    if composition == "uniform":
        return adata[~first | (obs["truth"] == rng.choice(obs["truth"].value_counts().index[:3]))].copy()
    if composition.startswith("lesion"):
        sick = first & (height < np.quantile(height[first], int(composition[-3:-1]) / 100))
        counts = adata.X.toarray()
        genes = rng.permutation(np.argsort(-counts.mean(axis=0))[:300])[: min(12, adata.n_vars // 6)]
        counts[np.ix_(sick, genes)] += rng.poisson(4 + 2 * counts[:, genes].std(axis=0), (sick.sum(), len(genes)))
        adata.X, obs["truth"] = sp.csr_matrix(counts), np.where(sick, "lesion", obs["truth"])
    if composition == "cores":
        core = np.full(adata.n_obs, -1)
        apart = np.column_stack([points, 1e9 * pd.factorize(obs["section"])[0]])
        for near in KDTree(apart).query(rng.permutation(apart), CORE_SIZE)[1]:
            if core.max() < 29 and (core[near] < 0).all():
                core[near] = core.max() + 1
        obs["section"] = core.astype(str)
        return adata[core >= 0].copy()
    return adata


def plant(adata: ad.AnnData, effect: str, rng: np.random.Generator) -> None:
    """Give each section its own background, gene-wise factors, or depth."""
    counts = np.rint(adata.X.toarray()).astype(int)
    level = counts.mean(axis=0)
    for rows in adata.obs.groupby("section", observed=True).indices.values():
        if effect == "shift":
            counts[rows] += rng.poisson(0.3 * level * rng.exponential(size=len(level)), counts[rows].shape)
        elif effect == "factors":
            factors = rng.lognormal(0, 0.5, len(level))
            counts[rows] = rng.binomial(counts[rows], factors.clip(max=1)) + rng.poisson(
                counts[rows] * (factors - 1).clip(0)
            )
        elif effect == "depth":
            counts[rows] = rng.binomial(counts[rows], rng.uniform(0.25, 1))
    adata.X = sp.csr_matrix(counts, dtype=np.float32)


def cohort(folder: Path, tissue: str, effect: str, composition: str, seed: int) -> ad.AnnData:
    rng = np.random.default_rng(seed)
    files = {"mpfc": panel(folder).query("group == 'mpfc'").index, "tumours": TUMOURS}.get(tissue, [tissue])
    if tissue == "simulated":
        adata = st.datasets.simulate(6000, 5, pattern="blobs", rng=seed)
        annotation = adata.obs["truth"]
    else:
        adata, annotation = load(folder, *rng.permutation(list(files)))
    adata.obs["truth"] = annotation.astype(object)
    if len(files) == 1 and composition != "cores":
        adata.obs["section"] = rng.integers(3, size=adata.n_obs).astype(str)
    adata = compose(adata, composition, rng)
    if effect in EFFECTS[1:]:
        plant(adata, effect, rng)
    if effect == "real, as components":
        adata.obsm["X_pca"] = sc.pp.pca(sc.pp.scale(np.log1p(sc.pp.normalize_total(adata, copy=True).X.toarray())), 30)
    return adata


def fit(folder: Path, job: tuple[str, str, str, int, bool]) -> dict[str, Any]:
    tissue, effect, composition, seed, corrected = job
    adata = cohort(folder, tissue, effect, composition, seed)
    truth = adata.obs.pop("truth")
    options: dict[str, Any] = {"library_key": "section", "batch_key": None if corrected else False, "rng": seed}
    options["use_rep"] = "X_pca" if "X_pca" in adata.obsm else None
    st.tl.spatial_domains(adata, 6 if tissue == "tumours" else truth.nunique(), progress=False, **options)
    labels = adata.obs["domain"]
    sections = adata.obs.groupby("section", observed=True).indices.values()
    run = dict(zip(["tissue", "effect", "composition", "seed", "corrected"], job, strict=True))
    return run | {
        "ari": ari(truth, labels),
        "by_section": np.mean([ari(truth.iloc[r], labels.iloc[r]) for r in sections]),
    }


def cases(sections: list[str]) -> list[tuple[str, str, str]]:
    real = product(["mpfc"], ["real", "real, as components"], COMPOSITIONS)
    return [*real, *product(sections, EFFECTS, COMPOSITIONS), ("tumours", "real", "shared")]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--sections", nargs="*", default=SECTIONS, help="those to plant effects in")
    args = arguments.parse_args()
    jobs = [(*case, *rest) for case in cases(args.sections) for rest in product(range(args.seeds), (True, False))]
    runs = pd.DataFrame(in_workers(partial(fit, args.data), jobs))
    tumours = runs["tissue"] == "tumours"
    for corrected, own in runs[~tumours].groupby("corrected"):
        show(f"Pooled ARI, corrected: {corrected}", own.pivot_table("ari", "effect", "composition", sort=False))
    show("Cores", runs.query("composition == 'cores'").pivot_table("ari", "tissue", ["effect", "corrected"]).T)
    show("Five tumours", runs[tumours].groupby("corrected")[["ari", "by_section"]].mean())


if __name__ == "__main__":
    main()
