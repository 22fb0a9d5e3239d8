"""Reading a file with its matrices left on disk, and writing a copy of it with new annotations."""

import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import spatialdata
import zarr
from anndata import AnnData, settings
from anndata.experimental import read_elem_lazy
from anndata.io import read_elem, sparse_dataset, write_elem

from stdyer._input import Data, get_table
from stdyer._output import is_zarr

_ANNOTATIONS = ("obs", "obsm", "varm", "uns")


@dataclass(frozen=True)
class Store:
    """An open input: its path, its root group, and its data."""

    path: Path
    root: Any
    data: Data

    def write(self, path: Path, table_key: str | None) -> None:
        """Copy the input to `path`, with the table's annotations as they are now."""
        table = get_table(self.data, table_key)
        same_format = self.path.is_dir() == (path.suffix == ".zarr")
        if same_format and self.path.is_dir():
            shutil.copytree(self.path, path, copy_function=shutil.copyfile)
            for folder in [path, *filter(Path.is_dir, path.rglob("*"))]:
                folder.chmod(folder.stat().st_mode | 0o700)  # The input may be read-only.
        elif same_format:
            shutil.copyfile(self.path, path)
            _reserve(path, sum(_n_bytes(getattr(table, name)) for name in _ANNOTATIONS))

        # Nullable text can only have come from the input, so whatever reads that reads the copy.
        nullable = settings.override(allow_write_nullable_strings=True)
        with _open(path, "a") as root, warnings.catch_warnings(), nullable:
            warnings.filterwarnings("ignore", module="zarr")  # Notes on which parts of its format are still drafts.
            group = root
            if isinstance(self.data, spatialdata.SpatialData):
                group = root["tables"][next(name for name, own in self.data.tables.items() if own is table)]
            if not same_format:
                root.attrs.update(self.root.attrs)
                for name in set(self.root) - set(_ANNOTATIONS):
                    write_elem(root, name, _read(self.root[name], lazily=name in ("X", "layers", "raw")))
            for name in _ANNOTATIONS:
                write_elem(group, name, table.obs if name == "obs" else dict(getattr(table, name)))
            if path.is_dir():
                zarr.consolidate_metadata(root.store)


@contextmanager
def open_store(path: Path, output: Path) -> Iterator[Store]:
    """Open an h5ad file, an AnnData zarr store or a SpatialData store."""
    if not (is_zarr(path) if path.is_dir() else h5py.is_hdf5(path)):
        raise ValueError(f"{path} is neither an h5ad file nor a zarr store.")
    with _open(path, "r") as root:
        if "obs" in root and "var" in root:
            parts = {name: _read(root[name], lazily=True) for name in ("X", "layers") if name in root}
            parts |= {name: read_elem(root[name]) for name in ("var", *_ANNOTATIONS) if name in root}
            yield Store(path, root, AnnData(**parts))
        elif not path.is_dir() or "tables" not in root:
            raise ValueError(f"{path} holds neither an AnnData nor a SpatialData with a table.")
        elif output.suffix != ".zarr":
            raise ValueError(f"{path} is a SpatialData store, which {output} cannot hold. Write to a .zarr store.")
        else:
            yield Store(path, root, spatialdata.read_zarr(path))


def _reserve(path: Path, n_bytes: int) -> None:
    """Claim room at the end of a file. HDF5 hands back what it does not use, but may crash if the disk fills."""
    with path.open("ab") as file:
        for _ in range(2 + n_bytes // 2**20):
            file.write(bytes(2**20))


def _n_bytes(element: Any) -> int:
    if isinstance(element, Mapping):
        return sum(map(_n_bytes, element.values()))
    return getattr(element, "nbytes", 0) or sys.getsizeof(element)


def _open(path: Path, mode: Any) -> AbstractContextManager[Any]:
    if path.is_dir() or (path.suffix == ".zarr" and not path.exists()):
        return nullcontext(zarr.open_group(path, mode=mode, use_consolidated=False))
    return h5py.File(path, mode)


def _read(element: Any, lazily: bool) -> Any:
    encoding = element.attrs.get("encoding-type") if lazily else None
    if encoding in ("csr_matrix", "csc_matrix"):
        return sparse_dataset(element)
    if encoding == "array":
        return read_elem_lazy(element)
    if encoding in ("dict", "raw"):
        return {name: _read(element[name], lazily) for name in element}
    return read_elem(element)
