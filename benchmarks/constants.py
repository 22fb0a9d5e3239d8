"""How much of the panel score comes from choosing constants on the panel.

Each constant that was searched is moved both ways. For each group, the best variant on the other groups is scored.
"""

from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from accuracy import partition
from common import ari, by_group, in_workers, load, panel, parser, show

from stdyer._preparation import Constants

ALTERNATIVES: dict[str, list[Any]] = {
    "partition.norm_power": [0.2, 0.6],
    "partition.prior_per_neighbor": [1 / 24, 1 / 8],
    "partition.merit_weights": [(1, 0.7, 0), (1, 1, 1.5)],
    "partition.kept_share": [0.15, 0.5],
    "partition.elongation": [0, 1.5],
    "graph.tolerated_blur": [0.15, 0.4],
}
PRICES = [0.12, 0.15, 0.18, 0.21, 0.24, 0.3]


def starts(folder: Path, n_seeds: int, job: tuple[str, str, Any]) -> list[dict[str, Any]]:
    file, constant, value = job
    adata, annotation = load(folder, file)
    stage, name = constant.split(".")
    constants = Constants(**{stage: replace(getattr(Constants(), stage), **{name: value})})
    n_domains = None if name == "price" else int(panel(folder)["n_domains"][file])
    scores = [ari(annotation, partition(adata, n_domains, seed, constants)) for seed in range(n_seeds)]
    return [{"variant": f"{name}={value}", "file": file, "ari": score} for score in scores]


def main() -> None:
    args = parser(__doc__).parse_args()
    groups = panel(args.data).query("panel == 'first'")["group"]
    unchanged = "partition.norm_power", Constants().partition.norm_power
    searches = {
        "The partition (the first row is the default)": [unchanged]
        + [(name, value) for name, values in ALTERNATIVES.items() for value in values],
        "The price of a domain": [("partition.price", price) for price in PRICES],
    }
    for title, variants in searches.items():
        jobs = [(file, *variant) for variant, file in product(variants, groups.index)]
        runs = pd.DataFrame([run for runs in in_workers(partial(starts, args.data, args.seeds), jobs) for run in runs])
        table = by_group(runs, "ari", groups)
        show(title, table)
        scores = table.drop(columns="mean")
        held_out = [scores[group][scores.drop(columns=group).mean(axis=1).idxmax()] for group in scores]
        print(f"Leave one group out: {np.mean(held_out):.3f}")


if __name__ == "__main__":
    main()
