"""Converting stored models of earlier formats. A step spells its values out, so that later changes miss it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, TypeAlias

import numpy as np
from scipy.cluster.hierarchy import linkage

from stdyer._graph import IslandConfig
from stdyer._utils import Array

from ._schema import FORMAT, check

Arrays: TypeAlias = dict[str, Array]


def _from_1(old: Arrays) -> dict[str, Any]:
    prefixes = {
        "fit.preparation.n_neighbors": "neighborhood.size",
        "fit.preparation.landmarks": "features.batches.landmarks",
        "fit.preparation.batch_means": "features.batches.means",
        "fit.preparation.batch_offsets": "features.batches.shifts",
        "fit.preparation.": "features.",
        "fit.order": "outputs",
        "fit.": "",
        "": "",
    }

    def renamed(name: str) -> str:
        prefix = next(filter(name.startswith, prefixes))
        return prefixes[prefix] + name.removeprefix(prefix)

    new = {renamed(name): value for name, value in old.items()}
    description = json.loads(str(new.pop("description")))
    is_stdyer = description["method"] == "stdyer"
    # Format 1 left these to the code of release 0.1.0.
    constants = {
        "source": description["source"],
        "settings": description["settings"]
        | ({"weight_decay": 0.0, "prior_rate": 0.1, "sharpen_borders": False} if is_stdyer else {"weight_decay": 1e-4}),
        "neighborhood.config": {
            "sizes": [4, 6, 8, 12, 18],
            "gap": 3.0,
            "tolerated_blur": 0.25,
            "max_signal_loss": 0.12,
            "candidates_per_neighbor": 3,
        },
        "islands.config": asdict(IslandConfig()),  # Never used, since there are none.
        "features.config": {
            "min_counts": 0.0,
            "min_detections": 3,
            "max_z_score": 10.0,
            "max_components": 100,
            "units_per_component": 30,
            "agreement_power": 0.75,
            "min_gene_overlap": 0.5,
            "min_retained": 0.2,
        },
        "features.batches.config": {
            "units_per_batch": 4000,
            "n_landmarks": 96,
            "n_patterns": 20,
            "n_new_patterns": 5,
            "pattern_gain": 6.0,
            "max_composition": 0.5,
            "breadth": [0.25, 0.55],
            "many_batches": [5, 12],
            "extra_breadth": 0.5,
            "clumping": 2.0,
            "end_quantile": 0.05,
        },
        "refinement": {
            "n_voters": 6,
            "full_vote_neighbors": 18,
            "sure_votes": 0.0,
            "mlp_layers": [100],
            "mlp_iterations": 1000,
            "mlp_units": 50_000,
        },
        "confidence.config": {
            "shrinkage": 0.1,
            "temperature": 3.0,
            "usual_quantile": 0.9,
            "reach": 2.0,
            "steepness": 4.0,
            "unseen_reach": 1.5,
        },
    }
    return {
        **new,
        **{name: json.dumps(values) for name, values in constants.items()},
        "stdyer_version": "0.1.0",
        "method": description["method"],
        "module_class": "StDyerModule" if is_stdyer else "SRDGNModule",
        "n_outputs": len(new["outputs"]),
        "features.batches.uncertainty": np.zeros(len(new["features.batches.means"])),
        **_tree_above(new["confidence.means"], new["features.projection.agreement"] ** 0.75),
        "names": np.arange(len(new["outputs"])).astype(str),
        "neighborhood.width": 0.0,
        **dict.fromkeys(("islands.weights", "islands.contrasts"), new["confidence.means"][:0]),
        "islands.biases": np.zeros(0, np.float32),
        "features.projection.chance": 0.0,
        "features.projection.scale": new["features.projection.agreement"] ** 0.75,
    }


def _tree_above(means: Array, scale: Array) -> dict[str, Array]:
    """Format 1 has no tree, but its domains can be joined by their mean factors. Their sizes were not stored."""
    n_domains = len(means)
    tree = linkage(means / scale, "ward")
    lowest, domains, parents = list(range(n_domains)), [], []
    for pair in tree[:, :2].astype(int):
        kept, joined = sorted(lowest[cluster] for cluster in pair)
        lowest.append(kept)
        parents.append(kept)
        domains.append(joined)
    order = np.array([0, *domains[::-1]])
    return {
        "tree.parents": np.argsort(order)[[0, *parents[::-1]]],
        "tree.domains": order,
        "tree.weights": np.zeros_like(means),
        "tree.biases": np.zeros(n_domains, np.float32),
        "tree.shares": np.full(n_domains, 1 / n_domains),
        "tree.means": means[order],
        "tree.gains": np.append(0, tree[::-1, 2] ** 2 / (2 * n_domains)),
    }


# From each format to the next.
MIGRATIONS: dict[int, Callable[[Arrays], dict[str, Any]]] = {1: _from_1}


def current(stored: Mapping[str, Any]) -> Arrays:
    """A checked copy of `stored`, in the current format."""
    if "stdyer_format" not in stored:
        raise ValueError("This is not a stdyer model: it has no format version.")
    with refusing_damage():
        arrays = _as_arrays(stored)
        found = int(arrays["stdyer_format"])
    if found > FORMAT:
        raise ValueError(
            f"The model has format {found}, from stdyer {arrays.get('stdyer_version', '(unknown)')}, and this stdyer "
            f"reads up to {FORMAT}. Upgrade stdyer."
        )
    with refusing_damage():
        for number in range(found, FORMAT):
            arrays = _as_arrays(MIGRATIONS[number](arrays) | {"stdyer_format": number + 1})
        check(arrays)
    return arrays


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Report whatever goes wrong in reading a model as damage to it."""
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"The stored model is incomplete or damaged: {error}. Fit it again.") from error


def _as_arrays(values: Mapping[str, Any]) -> Arrays:
    arrays = {name: np.array(value) for name, value in values.items()}
    # Text comes back from h5ad and zarr in other types.
    return {name: np.array(a.tolist(), dtype=str) if a.dtype.kind in "OT" else a for name, a in arrays.items()}
