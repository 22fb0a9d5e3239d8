"""Feeding a network with windows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stdyer._features import Inputs
from stdyer._graph import with_self
from stdyer._input import Layout
from stdyer._utils import Array, blocks, thread_map

_BLOCK_VALUES = 2**21
# Too few rows leave matrix products inefficient, however wide the input.
_MIN_BLOCK_UNITS = 128


@dataclass(frozen=True)
class TrainingSet:
    """The whole tissue, and the ascending `units` of it that training draws from.

    `candidates` lists a wider circle for each of these units, beginning with its `neighbors`.
    It is pickled for spawned ranks, so it must not hold the matrix, which may be an open file.
    """

    inputs: Inputs
    neighbors: Array
    layout: Layout
    units: Array
    candidates: Array


def window_tensors(inputs: Inputs, units: Array, neighbors: Array) -> dict[str, Tensor]:
    """The `x` and `mask` that a network reads."""
    windows = with_self(units, neighbors)
    return {"x": torch.from_numpy(inputs.rows(windows)), "mask": torch.from_numpy(windows >= 0)}


def map_windows(
    function: Callable[..., tuple[Tensor, ...]],
    device: torch.device,
    inputs: Inputs,
    neighbors: Array,
    units: Array,
    order: Array | None = None,
    **others: Array,
) -> list[Array]:
    """Each output of `function(x, mask, **others)` for the windows of `units`, which are visited in this `order`."""
    order = np.arange(len(units)) if order is None else order
    size = max(_MIN_BLOCK_UNITS, _BLOCK_VALUES // (inputs.width * (neighbors.shape[1] + 1)))

    @torch.no_grad()
    def apply(block: slice) -> list[Array]:
        own = units[order[block]]
        tensors = window_tensors(inputs, own, neighbors.take(own, axis=0))
        tensors |= {name: torch.from_numpy(values[own]) for name, values in others.items()}
        return [result.cpu().numpy() for result in function(**{name: t.to(device) for name, t in tensors.items()})]

    outputs = [np.empty((len(units), *result.shape[1:]), np.float32) for result in apply(slice(1))]

    def fill(block: slice) -> None:
        for output, result in zip(outputs, apply(block), strict=True):
            output[order[block]] = result

    # Threads that take whole blocks are faster than torch's own, which share each small operation.
    with torch_threads(1):
        thread_map(fill, blocks(len(units), size))
    return outputs


@contextmanager
def torch_threads(n_threads: int) -> Iterator[None]:
    """Run torch's operations on this many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(n_threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
