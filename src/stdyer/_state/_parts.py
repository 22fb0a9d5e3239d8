"""Reading single stages of a stored model."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from stdyer._tree import Tree
from stdyer._utils import Array

from ._migrations import current
from ._schema import SCHEMA


def decode_tree(stored: Mapping[str, Any]) -> Tree:
    """Only the tree, which is quick."""
    return restore(Tree, current(stored), "tree")


def decode_patterns(stored: Mapping[str, Any]) -> tuple[Array, Array]:
    """Only the genes, and their z-scores that go with each factor."""
    arrays = current(stored)
    return arrays["features.genes.names"], arrays["features.projection.patterns"]


def restore(kind: Any, arrays: Mapping[str, Array], name: str) -> Any:
    """The object of this `kind` whose entries begin with `name`."""
    if SCHEMA.get(name) == "json":
        values = json.loads(str(arrays[name]))
        # Every field is read, so that today's default never stands in for a missing one.
        values = {field.name: values[field.name] for field in fields(kind)}
        return kind(**{key: tuple(value) if isinstance(value, list) else value for key, value in values.items()})
    if is_dataclass(kind):
        return kind(**{f.name: restore(f.type, arrays, f"{name}.{f.name}") for f in fields(kind)})  # type: ignore[operator]
    return arrays[name].item() if np.ndim(arrays[name]) == 0 else arrays[name]
