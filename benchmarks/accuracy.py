"""Score both panels, by group, beside the figures that come with them."""

import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import ari, auroc, by_group, in_workers, load, panel, parser, show, source
from sklearn.metrics import normalized_mutual_info_score

import stdyer as st
from stdyer._input import Source, read_tissue
from stdyer._partition import choose_n_domains, cluster_factors
from stdyer._preparation import Constants, choose_scale, prepare

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no_number": {"n_domains": None},
    "no_network": {},
    "mean_pooling": {"attention": False},
    "fixed_graph": {"dynamic_graph": "fixed"},
    "nearest_graph": {"dynamic_graph": "nearest"},
    "soft_graph": {"dynamic_graph": "soft"},
    "rewired_encoder": {"rewire_encoder": True},
    "no_neighbor_loss": {"neighbor_weight": 0},
    "no_sharpening": {"sharpen_borders": False},
    "no_anchor": {"anchor_weight": 0},
    "no_refinement": {"refinement": "none"},
    "paper": {"preset": "paper"},
    "paper_mixture": {"preset": "paper", "start": "mixture"},
    "srdgn": {"method": "srdgn"},
    "srdgn_paper": {"method": "srdgn", "preset": "paper"},
    "srdgn_no_reconstruction": {"method": "srdgn", "reconstruction_weight": 0},
    "srdgn_no_spatial": {"method": "srdgn", "spatial_weight": 0},
    "srdgn_no_detection": {"method": "srdgn", "detection_weight": 0},
}


def partition(adata: Any, n_domains: int | None, seed: int, constants: Constants) -> np.ndarray:
    """The labels of the partition stage, with no network at all. Units outside the training sample get -1."""
    rng = np.random.default_rng(seed)
    prepared = prepare(read_tissue(adata, Source(**source(adata))), st.model.StDyerSettings(), rng, constants)
    n_domains = n_domains or choose_n_domains(prepared.views, rng)[0]
    prepared = choose_scale(prepared, n_domains, st.model.StDyerSettings(), rng)
    labels = np.full(adata.n_obs, -1)
    labels[prepared.units] = cluster_factors(prepared.views, n_domains, rng).labels.argmax(axis=1)
    return labels


def fit(folder: Path, job: tuple[str, str, int]) -> dict[str, Any]:
    variant, file, seed = job
    adata, annotation = load(folder, file)
    n_domains = int(panel(folder)["n_domains"][file])
    run = {"variant": variant, "file": file}
    if variant == "no_network":
        labels = partition(adata, n_domains, seed, Constants())
        return run | {"ari": ari(annotation.where(labels >= 0), labels)}
    started = time.perf_counter()
    st.tl.spatial_domains(
        adata, rng=seed, progress=False, **{"n_domains": n_domains} | source(adata) | VARIANTS[variant]
    )
    labels, seconds = adata.obs["domain"], time.perf_counter() - started
    if variant == "no_number":
        st.tl.cut_domains(adata, n_domains, key_added="cut")
        run["ari_of_the_true_cut"] = ari(annotation, adata.obs["cut"])
    return run | {
        "seconds": seconds,
        "width": adata.uns["domain"]["params"]["width"],
        "ari": ari(annotation, labels),
        "nmi": ari(annotation, labels, normalized_mutual_info_score),
        "auroc": auroc(annotation, labels, adata.obs["domain_confidence"]),
        "n_domains": labels.nunique(),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--variants", nargs="+", default=["default"], choices=VARIANTS)
    arguments.add_argument("--groups", nargs="+", help="only these groups of the panels")
    args = arguments.parse_args()
    sections = panel(args.data)
    sections = sections[sections["group"].isin(args.groups or sections["group"])]
    runs = pd.DataFrame(in_workers(partial(fit, args.data), product(args.variants, sections.index, range(args.seeds))))

    for name, own in sections.groupby("panel"):
        print(f"\n=== The {name} panel ===")
        report(runs[runs["file"].isin(own.index)], own.drop(columns="panel").dropna(axis=1, how="all"))


def report(runs: pd.DataFrame, sections: pd.DataFrame) -> None:
    groups = sections["group"]
    others = sections.drop(columns=["group", "n_domains"]).melt(
        var_name="variant", value_name="ari", ignore_index=False
    )
    show("ARI", by_group(runs, "ari", groups))
    show("ARI of the others, over the sections that each was run on", by_group(others.reset_index(), "ari", groups))
    show("Standard deviation of the ARI over seeds", by_group(runs, "ari", groups, "std"))
    for column in runs.columns.drop(["variant", "file", "ari"]):
        show(column, by_group(runs, column, groups))
    show("ARI of each section", runs.pivot_table("ari", "file", "variant", sort=False))


if __name__ == "__main__":
    main()
