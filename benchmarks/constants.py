"""How much of the panel score comes from choosing constants on the panel.

Each constant that was searched is moved both ways. For each group, the best variant on the other groups is scored.
"""

from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from accuracy import warm_start
from common import ari, by_group, in_workers, load, panel, parser, show, source

ALTERNATIVES: dict[str, list[Any]] = {
    "_cluster._consensus._TEMPER": [0.2, 0.6],
    "_cluster._consensus._PRIOR_PER_NEIGHBOR": [1 / 24, 1 / 8],
    "_cluster._consensus._SCORE_WEIGHTS": [(1, 0.7, 0), (1, 1, 1.5)],
    "_cluster._consensus._KEPT_SHARE": [0.15, 0.5],
    "_graph._windows._ELONGATION": [0, 1.5],
    "_graph._windows._TOLERATED_BLUR": [0.15, 0.4],
}
PRICES = [0.12, 0.15, 0.18, 0.21, 0.24, 0.3]


def starts(folder: Path, n_seeds: int, job: tuple[str, str, Any]) -> list[dict[str, Any]]:
    from stdyer._cluster import choose_n_domains
    from stdyer._input import Source, read_tissue
    from stdyer._prepare import prepare_training
    from stdyer.model import StDyerSettings

    file, constant, value = job
    adata, annotation = load(folder, file)
    module, name = f"stdyer.{constant}".rsplit(".", 1)
    runs = []
    with mock.patch.object(import_module(module), name, value):
        for seed in range(n_seeds):
            n_domains = int(panel(folder)["n_domains"][file])
            if name == "_PRICE":
                rng = np.random.default_rng(seed)
                data = prepare_training(read_tissue(adata, Source(**source(adata))), StDyerSettings(), rng)[1]
                n_domains = choose_n_domains(None, data.profiles, rng)[0]
            score = ari(annotation, warm_start(adata, n_domains, seed))
            runs.append({"variant": f"{name}={value}", "file": file, "ari": score})
    return runs


def main() -> None:
    args = parser(__doc__).parse_args()
    groups = panel(args.data)["group"]
    unchanged = "_cluster._consensus._TEMPER", import_module("stdyer._cluster._consensus")._TEMPER
    searches = {
        "The warm start (the first row is the default)": [unchanged]
        + [(name, value) for name, values in ALTERNATIVES.items() for value in values],
        "The price of a domain": [("_cluster._n_domains._PRICE", price) for price in PRICES],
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
