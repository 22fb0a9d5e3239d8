"""Small, scattered and thin domains, and the choice of their number, on simulated tissue."""

import argparse
from itertools import product
from typing import Any

import pandas as pd
from common import ari, best_f1, in_workers, show

import stdyer as st

CASES: dict[str, dict[str, Any]] = {
    "one patch of 40 cells in 4,000": {"n_domains": 5, "rare_share": 0.01},
    "25 islands of 8 cells": {"n_domains": 5, "rare_share": 0.05, "rare_pieces": 25},
    "layers 3 cells thick": {"n_units": 2500, "n_domains": 16},
    "a domain in one sample of three": {"n_units": 2000, "n_domains": 5, "n_sections": 3, "rare_share": 0.15},
    "3 domains, no number": {"n_domains": 3},
    "8 domains, no number": {"n_domains": 8, "pattern": "blobs"},
    "20 domains, no number": {"n_units": 8000, "n_domains": 20, "pattern": "blobs"},
}


def fit(job: tuple[str, int]) -> dict[str, Any]:
    case, seed = job
    adata = st.datasets.simulate(**CASES[case], rng=seed)
    truth = adata.obs.pop("truth")
    n_domains = None if "no number" in case else CASES[case]["n_domains"]
    st.tl.spatial_domains(adata, n_domains, library_key="section", rng=seed, progress=False)
    labels = adata.obs["domain"]
    worst = min(best_f1(truth == domain, labels) for domain in truth.cat.categories)
    return {"case": case, "ari": ari(truth, labels), "worst_f1": worst, "n_domains": labels.nunique()}


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--seeds", type=int, default=5)
    runs = pd.DataFrame(in_workers(fit, product(CASES, range(arguments.parse_args().seeds))))
    show(
        "Means", runs.groupby("case", sort=False).agg({"ari": "mean", "worst_f1": "mean", "n_domains": ["min", "max"]})
    )
