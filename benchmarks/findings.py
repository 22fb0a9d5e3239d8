"""False positives, power, a known finding, and the stability of instances."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from common import in_workers, show
from pancreas import endocrine_cells
from scipy.spatial import KDTree

import stdyer as st

warnings.filterwarnings("ignore", "The fit corrected batches")


def simulated_cohort(fold_change: float, spread: float, rng: np.random.Generator) -> ad.AnnData:
    """12 donors with two sections each, of 60 patches in 5 domains. Donors differ in every share, by this `spread`."""
    parts = []
    for donor in range(12):
        shares = np.array([0.1, 0.15, 0.2, 0.25, 0.3]) * rng.lognormal(0, spread, 5)
        shares[0] *= fold_change ** (donor % 2)
        shares[1:] *= (1 - min(shares[0], 0.9)) / shares[1:].sum()
        for section in range(2):
            points = rng.random((500, 2))
            patches = KDTree(rng.random((60, 2))).query(points)[1]
            ranks = np.argsort(np.lexsort((points[:, 0], patches))) / len(points)
            obs = {"domain": np.searchsorted(np.cumsum(shares), ranks), "x": points[:, 0], "y": points[:, 1]}
            parts.append(pd.DataFrame(obs).assign(donor=donor, section=2 * donor + section, ill=donor % 2))
    return ad.AnnData(obs=pd.concat(parts, ignore_index=True).rename(index=str))


def simulated(job: tuple[float, float, int]) -> pd.DataFrame:
    fold_change, spread, seed = job
    adata = simulated_cohort(fold_change, spread, np.random.default_rng(seed))
    measures = {} if fold_change == 1 else {"measures": "share"}
    return st.tl.compare_domains(adata, "ill", sample_key="donor", library_key="section", **measures)


def shuffled(adata: ad.AnnData, seed: int) -> pd.DataFrame:
    donors = np.random.default_rng(seed).permutation(adata.obs["donor"].cat.categories)
    adata.obs["made_up"] = adata.obs["donor"].isin(donors[:6])
    return st.tl.compare_domains(adata, "made_up", sample_key="donor")


def false_positives(tests: list[pd.DataFrame]) -> pd.Series:
    found = pd.concat(tests)
    below = found["pvalue"] < 0.05
    return pd.concat([below.groupby(found["measure"].str.split().str[0]).mean(), pd.Series({"all": below.mean()})])


def diabetes(n_draws: int) -> None:
    adata = st.datasets.diabetes()
    st.tl.spatial_domains(adata, use_rep="cell_type", library_key="section")
    beta = (adata.obs["cell_type"] == "beta").groupby(adata.obs["domain"], observed=True).mean().idxmax()
    tests = st.tl.compare_domains(adata, "condition", sample_key="donor")
    show("The beta-cell domain", tests[(tests["domain"] == beta) & (tests["measure"] == "share")])
    show("p < 0.05 under made-up conditions", false_positives(in_workers(partial(shuffled, adata), range(n_draws))))


def islets(folder: Path) -> None:
    adata = ad.read_h5ad(folder / "xenium_pancreas.h5ad")
    endocrine, counts = pd.Series(endocrine_cells(adata), adata.obs_names), {}
    st.tl.spatial_domains(adata)
    for number in range(3, len(adata.uns["domain"]["model"]["tree.parents"]) + 1, 3):
        st.tl.cut_domains(adata, number, key_added="cut")
        shares = endocrine.groupby(adata.obs["cut"], observed=True).mean()
        if (shares > 0.5).sum() == 1:
            counts[number] = (st.tl.domain_instances(adata, key="cut")["domain"] == shares.idxmax()).sum()
    show("Islets, at the cuts where they are one domain", pd.Series(counts))


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the folder with xenium_pancreas.h5ad")
    arguments.add_argument("--draws", type=int, default=40)
    args = arguments.parse_args()
    null = in_workers(simulated, [(1, 0.6, seed) for seed in range(args.draws)])
    show("p < 0.05 in simulated cohorts whose donors differ by 60%", false_positives(null))
    planted = pd.concat(in_workers(simulated, [(2, 0.3, seed) for seed in range(5 * args.draws)]))
    show("A twofold change is found", (planted.query("domain == '0'")[["pvalue", "padj"]] < 0.05).mean())
    diabetes(args.draws)
    islets(args.data)
