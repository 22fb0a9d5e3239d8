"""Output that appears whole or not at all."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_AT_FDCWD = -100
_EXCHANGE = 2


def check_output(path: Path, suffixes: tuple[str, ...], overwrite: bool, *others: Path) -> None:
    """Refuse a path that cannot be written, or whose writing would harm one of the `others`."""
    if path.suffix not in suffixes:
        raise ValueError(f"The name of {path} must end in one of {', '.join(suffixes)}.")
    real = path.resolve()
    for other in map(Path.resolve, others):
        if other in real.parents or real in other.parents:
            raise ValueError(f"{path} and {other} lie inside one another. Write somewhere else.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Pass `overwrite=True` to replace it.")
    if path.exists() and path.is_dir() != (path.suffix == ".zarr" and is_zarr(path)):
        raise ValueError(f"{path} is a folder but not a zarr store, so it will not be replaced.")
    try:
        TemporaryDirectory(dir=real.parent).cleanup()
    except OSError as error:
        raise OSError(f"Cannot write to the folder {path.parent}: {error.strerror}.") from error


def is_zarr(path: Path) -> bool:
    """Whether `path` is a zarr group, of either format."""
    return (path / "zarr.json").exists() or (path / ".zgroup").exists()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A scratch path beside `path`, which takes its place if the block succeeds."""
    name, path = path.name, path.resolve()
    with TemporaryDirectory(prefix=".stdyer-", dir=path.parent) as folder:
        new = Path(folder) / name
        yield new
        if path.exists():
            shutil.copymode(path, new)  # A private file stays private.
        if not (new.is_dir() and path.exists()):
            new.replace(path)
        elif not _exchange(new, path):
            # Where folders cannot be swapped in one step, the old one waits under a name that can be found.
            old = path.rename(path.with_name(f"{path.name}.replaced-{os.getpid()}"))
            new.rename(path)
            old.rename(new)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically, which Python's own functions cannot do."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return swap is not None and swap(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _EXCHANGE) == 0
