"""A pipeline to arrays and back. An entry's dotted name is the path of attributes that leads to it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from operator import attrgetter
from typing import Any

import pandas as pd
import torch

from stdyer import __version__
from stdyer._networks import Network, network_type
from stdyer._pipeline import Pipeline
from stdyer._settings import Settings
from stdyer._utils import Array
from stdyer.module import DomainModule

from ._migrations import current, refusing_damage
from ._parts import restore
from ._schema import EVIDENCE, FORMAT, HISTORY, MODULE, SCHEMA


def encode(pipeline: Pipeline) -> dict[str, Any]:
    """Everything that `pipeline` predicts with."""
    network = pipeline.network
    arrays: dict[str, Any] = {
        "stdyer_format": FORMAT,
        "stdyer_version": __version__,
        "method": network.method,
        "module_class": network.module_type.__name__,
        "n_outputs": network.n_outputs,
    }
    for name in [name for name in SCHEMA if name not in arrays]:
        value = attrgetter(name)(pipeline)
        arrays[name] = json.dumps(asdict(value)) if SCHEMA[name] == "json" else value
    arrays |= {MODULE + name: value.cpu().numpy().copy() for name, value in network.module.state_dict().items()}
    for prefix, table in {HISTORY: network.history, EVIDENCE: pipeline.evidence}.items():
        arrays |= {} if table is None else {f"{prefix}{name}": column.to_numpy() for name, column in table.items()}
    return arrays


def decode(
    stored: Mapping[str, Any],
    device: torch.device,
    settings_type: type[Settings] | None = None,
    module_type: type[DomainModule] | None = None,
) -> Pipeline:
    """The pipeline in a stored model of any released format. The types are those of the subclass that saved it."""
    arrays = current(stored)
    kind = network_type(str(arrays["method"]))
    if (saved := str(arrays["module_class"])) != (module_type or kind.module_type).__name__:
        raise ValueError(
            f"The model's network is a {saved}, and not a {(module_type or kind.module_type).__name__}. Load it with "
            "the class that saved it."
        )
    with refusing_damage():
        network = kind(restore(settings_type or kind.settings_type, arrays, "settings"), module_type)
        network.history = pd.DataFrame(_group(arrays, HISTORY))
        evidence = _group(arrays, EVIDENCE)
        others: dict[str, Any] = {"network": network, "evidence": pd.DataFrame(evidence) if evidence else None}
        stages = {f.name: restore(f.type, arrays, f.name) for f in fields(Pipeline) if f.name not in others}
        pipeline = Pipeline(**stages | others)
        n_input = pipeline.features.projection.weights.shape[0 if network.settings.reads_genes else 1]
        n_input *= 2 if pipeline.neighborhood.width else 1
        _load_weights(network, (n_input, int(arrays["n_outputs"]), pipeline.neighborhood.n_nearest), arrays)
    network.module.eval().to(device)
    return pipeline


def _load_weights(network: Network, sizes: tuple[int, int, int], arrays: Mapping[str, Array]) -> None:
    weights = {name: torch.from_numpy(value) for name, value in _group(arrays, MODULE).items()}
    # Shapes are compared before any memory is taken, since the stored settings could ask for any amount.
    with torch.device("meta"):
        network.build(*sizes)
    for name, expected in network.module.state_dict().items():
        if name not in weights or weights[name].shape != expected.shape:
            raise ValueError(f"{MODULE}{name} is missing, or does not have the shape {tuple(expected.shape)}")
    network.build(*sizes)
    network.module.load_state_dict(weights)


def _group(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): value for name, value in arrays.items() if name.startswith(prefix)}
