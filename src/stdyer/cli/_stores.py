"""Reading a file with its matrices left on disk, and writing a copy of it with new annotations."""

import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import spatialdata
import zarr
from anndata import AnnData, settings
from anndata.experimental import read_elem_lazy
from anndata.io import read_elem, sparse_dataset, write_elem

from stdyer._input import Data, get_table
from stdyer._keys import SECTION_KEY
from stdyer._output import is_zarr
from stdyer.io._read import read

from ._options import column_or_false

_ANNOTATIONS = ("obs", "obsm", "varm", "uns")


@dataclass(frozen=True)
class Store:
    """An open input: its path, its root group, and its data. Data that was read whole has no root."""

    path: Path
    root: Any
    data: Data

    def keys(
        self, layer: Any, use_rep: Any, spatial: str, library: Any, batch: Any, graph: Any, stack: bool, table_key: Any
    ) -> dict[str, Any]:
        """The arguments that say where a function finds its inputs."""
        is_cohort = self.root is None and SECTION_KEY in get_table(self.data, table_key).obs
        return {
            "layer": layer,
            "use_rep": use_rep,
            "spatial_key": spatial.split(",") if "," in spatial else spatial,
            "library_key": SECTION_KEY if library is None and is_cohort else column_or_false(library),
            "batch_key": column_or_false(batch),
            "connectivity_key": graph,
            "stack": stack,
            "table_key": table_key,
        }

    def writer(self, table_key: str | None) -> Callable[[Path], None]:
        """Writes the data as it is then."""
        return self._write_whole if self.root is None else partial(self._write_copy, table_key=table_key)

    def _write_whole(self, path: Path) -> None:
        with settings.override(allow_write_nullable_strings=True), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Notes on the defaults of zarr's formats.
            (self.data.write_zarr if path.suffix == ".zarr" and isinstance(self.data, AnnData) else self.data.write)(
                path
            )

    def _write_copy(self, path: Path, table_key: str | None) -> None:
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
def open_reference(path: Path) -> Iterator[Data | Path]:
    """Data, or the folder of a saved model as it is."""
    with nullcontext() if (path / "model.npz").exists() else open_inputs([path]) as store:
        yield path if store is None else store.data


@contextmanager
def open_inputs(
    paths: list[Path], output: Path | None = None, samples: Path | None = None, graph_key: str | None = None
) -> Iterator[Store]:
    """One h5ad file or zarr store is streamed. Vendors' folders and cohorts are read whole."""
    path = paths[0]
    if len(paths) > 1 or samples is not None or not (is_zarr(path) if path.is_dir() else h5py.is_hdf5(path)):
        yield Store(path, None, read(paths, samples=samples))
        return
    with _open(path, "r") as root:
        if "obs" in root and "var" in root:
            parts = {name: _read(root[name], lazily=True) for name in ("X", "layers") if name in root}
            parts |= {name: read_elem(root[name]) for name in ("var", *_ANNOTATIONS) if name in root}
            if graph_key is not None:
                parts["obsp"] = {
                    name: read_elem(root["obsp"][name]) for name in root.get("obsp", ()) if name == graph_key
                }
            yield Store(path, root, AnnData(**parts))
        elif not path.is_dir() or "tables" not in root:
            raise ValueError(f"{path} holds neither an AnnData nor a SpatialData with a table.")
        elif output is not None and output.suffix != ".zarr":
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
