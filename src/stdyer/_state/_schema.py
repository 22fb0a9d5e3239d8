"""What a stored model holds. A change to it needs a new `FORMAT` and a migration."""

from collections.abc import Mapping
from typing import Any

import numpy as np

FORMAT = 2

# Each entry's type, then its axes. Axes with the same name have the same length. A "json" entry is text.
SCHEMA = {
    "stdyer_format": "int",
    "stdyer_version": "text",
    "method": "text",
    "module_class": "text",
    "n_outputs": "int",
    "settings": "json",
    "source": "json",
    "neighborhood.config": "json",
    "neighborhood.size": "int",
    "neighborhood.width": "float",
    "islands.config": "json",
    "islands.weights": "float islands factors",
    "islands.biases": "float islands",
    "islands.contrasts": "float islands factors",
    "features.config": "json",
    "features.genes.names": "text genes",
    "features.genes.repeats": "int genes",
    "features.genes.kind": "text",
    "features.genes.depth": "float",
    "features.genes.share": "float genes",
    "features.genes.mean": "float genes",
    "features.genes.std": "float genes",
    "features.projection.weights": "float genes factors",
    "features.projection.patterns": "float genes factors",
    "features.projection.agreement": "float factors",
    "features.projection.scale": "float factors",
    "features.projection.chance": "float",
    "features.batches.config": "json",
    "features.batches.landmarks": "float landmarks factors_and_share",
    "features.batches.means": "float batches factors",
    "features.batches.shifts": "float batches factors",
    "features.batches.uncertainty": "float batches",
    "refinement": "json",
    "confidence.config": "json",
    "confidence.weights": "float domains factors",
    "confidence.biases": "float domains",
    "confidence.means": "float domains factors",
    "confidence.whitening": "float factors factors",
    "confidence.usual_distance": "float domains",
    "tree.parents": "int nodes",
    "tree.domains": "int nodes",
    "tree.weights": "float nodes factors",
    "tree.biases": "float nodes",
    "tree.shares": "float nodes",
    "tree.means": "float nodes factors",
    "tree.gains": "float nodes",
    "outputs": "int domains",
    "names": "text domains",
    "colors": "text domains",
}
# Groups whose members depend on the method: the weights, and the columns of two tables.
MODULE, HISTORY, EVIDENCE = "module.", "history.", "evidence."

_DTYPE_KINDS = {"int": "iu", "float": "f", "text": "U", "json": "U"}


def check(arrays: Mapping[str, Any]) -> None:
    """Raise a ValueError that names the first entry that does not follow the schema."""
    lengths: dict[str, int] = {}
    for name, entry in SCHEMA.items():
        kind, *axes = entry.split()
        if name not in arrays:
            raise ValueError(f"{name} is missing")
        value = arrays[name]
        expected = tuple(lengths.setdefault(axis, n) for axis, n in zip(axes, value.shape, strict=False))
        if value.dtype.kind not in _DTYPE_KINDS[kind] or value.ndim != len(axes) or value.shape != expected:
            raise ValueError(f"{name} should be {entry}, but is {value.dtype} of shape {value.shape}")
    for name, value in arrays.items():
        if value.dtype.kind == "f" and not name.startswith(HISTORY) and not np.isfinite(value).all():
            raise ValueError(f"{name} holds NaN or infinite values")
    if lengths["factors_and_share"] != lengths["factors"] + 1 or 0 in (lengths | {"islands": 1}).values():
        raise ValueError(f"its arrays have impossible lengths, {lengths}")
    if not ((arrays["outputs"] >= 0) & (arrays["outputs"] < arrays["n_outputs"])).all():
        raise ValueError("outputs names some that the network lacks")
    parents, domains, n_domains = arrays["tree.parents"], arrays["tree.domains"], lengths["domains"]
    in_order = ((parents >= 0) & (parents < np.arange(len(parents)).clip(1))).all() and len(parents) < 256
    if (
        not in_order
        or sorted(domains[:n_domains]) != list(range(n_domains))
        or not np.isin(domains, domains[:n_domains]).all()
    ):
        raise ValueError("tree.parents and tree.domains do not form a tree")
