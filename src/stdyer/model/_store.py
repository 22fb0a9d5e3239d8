"""A fitted model as plain arrays, in `uns` or in a file. Nothing is ever pickled."""

import os
import zipfile
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np

from stdyer._utils import Array

FORMAT_VERSION = 1
_FILE_NAME = "model.npz"

_Record = TypeVar("_Record")


def flatten(record: Any, prefix: str) -> dict[str, Any]:
    """The arrays and scalars of nested dataclasses, under dotted names."""
    if not is_dataclass(record):
        return {prefix: record}
    parts = (flatten(getattr(record, field.name), f"{prefix}.{field.name}") for field in fields(record))
    return {name: value for part in parts for name, value in part.items()}


def unflatten(kind: type[_Record], arrays: Mapping[str, Any], prefix: str) -> _Record:
    """The inverse of `flatten`."""
    if is_dataclass(kind):
        return kind(**{f.name: unflatten(f.type, arrays, f"{prefix}.{f.name}") for f in fields(kind)})  # type: ignore[arg-type]
    value = np.array(arrays[prefix])
    if value.dtype.kind in "OT":  # Text comes back from h5ad and zarr in other types.
        value = np.array(value.tolist(), dtype=str)
    return value.item() if value.ndim == 0 else value  # type: ignore[return-value]


def check_format(arrays: Mapping[str, Any]) -> None:
    """Refuse what this release cannot read."""
    if "stdyer_format" not in arrays:
        raise ValueError("This is not a stdyer model: it has no format version.")
    if (found := int(arrays["stdyer_format"])) > FORMAT_VERSION:
        raise ValueError(f"The model has format {found}, and this stdyer reads up to {FORMAT_VERSION}. Upgrade stdyer.")


def write(arrays: Mapping[str, Any], folder: str | os.PathLike[str], overwrite: bool) -> None:
    """Write the file whole or not at all."""
    path = Path(folder) / _FILE_NAME
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Pass `overwrite=True` to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        np.savez(Path(scratch) / _FILE_NAME, **arrays)
        (Path(scratch) / _FILE_NAME).replace(path)


def read(folder: str | os.PathLike[str]) -> dict[str, Array]:
    """Read what `write` wrote."""
    path = Path(folder) / _FILE_NAME
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged or is not a stdyer model: {error}") from error
