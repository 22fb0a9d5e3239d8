"""A model's arrays in a file. Nothing is ever pickled."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from stdyer._output import staged
from stdyer._utils import Array

_FILE_NAME = "model.npz"
# We store without compression, and weights hardly compress. Names do, which the allowance is for.
_MAX_INFLATION = 4
_ALLOWANCE = 2**26


def write_arrays(
    arrays: Mapping[str, Any], folder: str | os.PathLike[str], prefix: str | None, overwrite: bool
) -> None:
    """Write the file whole or not at all."""
    with replacing(Path(folder) / f"{prefix or ''}{_FILE_NAME}", overwrite) as scratch:
        np.savez(scratch, **arrays)


@contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """A scratch path, which takes the place of `path` if the block succeeds."""
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Pass `overwrite=True` to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path) as scratch:
        yield scratch


def read_arrays(folder: str | os.PathLike[str], prefix: str | None = None) -> dict[str, Array]:
    """Read what `write_arrays` wrote."""
    path = Path(folder) / f"{prefix or ''}{_FILE_NAME}"
    with path.open("rb") as file:
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if size > _MAX_INFLATION * path.stat().st_size + _ALLOWANCE:
                raise ValueError(f"it would inflate to {size / 1e6:.0f} MB")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
            raise ValueError(f"{path} is damaged or is not a stdyer model: {error}") from error
