"""Small, scattered and thin domains, and the choice of their number, on simulated tissue."""

import argparse
from itertools import product
from typing import Any

import pandas as pd
from accuracy import VARIANTS, partition
from common import ari, best_f1, in_workers, show

import stdyer as st
from stdyer._preparation import Constants

CASES: dict[str, dict[str, Any]] = {
    "one patch of 40 cells in 4,000": {"n_domains": 5, "rare_share": 0.01},
    "25 islands of 8 cells": {"n_domains": 5, "rare_share": 0.05, "rare_pieces": 25},
    "layers 3 cells thick": {"n_units": 2500, "n_domains": 16},
    "a domain in one sample of three": {"n_units": 2000, "n_domains": 5, "n_sections": 3, "rare_share": 0.15},
    "3 domains, no number": {"n_domains": 3},
    "8 domains, no number": {"n_domains": 8, "pattern": "blobs"},
    "20 domains, no number": {"n_units": 8000, "n_domains": 20, "pattern": "blobs"},
}


def fit(job: tuple[str, str, int]) -> dict[str, Any]:
    variant, case, seed = job
    adata = st.datasets.simulate(**CASES[case], rng=seed)
    truth = adata.obs.pop("truth")
    n_domains = None if "no number" in case else CASES[case]["n_domains"]
    if variant == "no_network":
        labels = pd.Series(partition(adata, n_domains, seed, Constants()))
    else:
        st.tl.spatial_domains(adata, n_domains, library_key="section", rng=seed, progress=False, **VARIANTS[variant])
        labels = adata.obs["domain"]
    worst = min(best_f1(truth == domain, labels) for domain in truth.cat.categories)
    return {
        "variant": variant,
        "case": case,
        "ari": ari(truth, labels),
        "worst_f1": worst,
        "n_domains": labels.nunique(),
    }


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--seeds", type=int, default=5)
    arguments.add_argument("--variants", nargs="+", default=["default"], choices=VARIANTS)
    arguments.add_argument("--case", default="", help="only the cases whose names hold this")
    args = arguments.parse_args()
    cases = [case for case in CASES if args.case in case]
    runs = pd.DataFrame(in_workers(fit, product(args.variants, cases, range(args.seeds))))
    measures = {"ari": "mean", "worst_f1": "mean", "n_domains": ["min", "max"]}
    show("Means", runs.groupby(["variant", "case"], sort=False).agg(measures))
