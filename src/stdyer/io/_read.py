"""One input, or several as a cohort."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import spatialdata
from anndata import AnnData

from stdyer._input import Data, get_table, read_layout
from stdyer._keys import ID_KEY, SECTION_KEY
from stdyer._log import logger, warn
from stdyer._output import is_zarr

from ._tables import read_table

File: TypeAlias = str | os.PathLike[str]


def read(paths: File | Sequence[File] | Mapping[str, File], *, samples: File | pd.DataFrame | None = None) -> Data:
    """Read a vendor's folder, an h5ad file or a zarr store; or several of them as a cohort.

    It reads the output of Space Ranger (Visium, and the 8 µm bins of Visium HD), Xenium, MERSCOPE and CosMx, without
    transcripts or full-size images.

    Parameters
    ----------
    paths
        One path or several. Sections are named after their files, or by the keys of a mapping.
    samples
        A sample sheet, as a CSV file or a table. One column has the sections' names, and the others, such as donor
        and condition, are added to `obs`.

    Returns
    -------
    An AnnData; a SpatialData only for one such store. A cohort has the genes that all inputs share, the sections in
    `obs["section"]`, and each unit's name in its own file in `obs["unit_id"]`.
    """
    named = _name_inputs(paths)
    sheet = samples if samples is None or isinstance(samples, pd.DataFrame) else read_table(Path(samples))
    parts = {name: _read_one(path, name) for name, path in named.items()}
    data = next(iter(parts.values())) if len(parts) == 1 else _join(parts)
    if sheet is not None:
        table = get_table(data, None)
        if SECTION_KEY not in table.obs:
            table.obs[SECTION_KEY] = pd.Categorical.from_codes(np.zeros(table.n_obs, int), list(named))
        _add_sheet(table, sheet)
    return data


def _name_inputs(paths: File | Sequence[File] | Mapping[str, File]) -> dict[str, Path]:
    if isinstance(paths, Mapping):
        named = {str(name): Path(path) for name, path in paths.items()}
    else:
        files = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        steps = [[part for part in path.absolute().parts[1:] if part != "outs"] for path in files]
        # As many of the folders above as it takes to tell the inputs apart.
        for depth in range(1, max(map(len, steps), default=1) + 1):
            names = ["_".join(own[-depth:]).removesuffix(".h5ad").removesuffix(".zarr") for own in steps]
            if len(named := dict(zip(names, files, strict=True))) == len(files):
                break
        else:
            raise ValueError(f"An input is listed twice among {[str(path) for path in files]}.")
    if not named:
        raise ValueError("`paths` is empty.")
    if absent := [str(path) for path in named.values() if not path.exists()]:
        raise FileNotFoundError(f"There is no {absent[0]}.")
    return named


def _read_one(path: Path, name: str) -> Data:
    if is_zarr(path):
        return ad.read_zarr(path) if (path / "obs").is_dir() else spatialdata.read_zarr(path)
    if path.is_dir():
        from ._vendors import read_folder  # Its imports take seconds.

        return read_folder(path, name)
    if not h5py.is_hdf5(path) or path.suffix == ".h5":
        raise ValueError(f"{path} is neither an h5ad file nor a zarr store. For a vendor's output, give its folder.")
    return ad.read_h5ad(path)


def _join(parts: dict[str, Data]) -> AnnData:
    tables: dict[str, AnnData] = {}
    libraries: dict[str, dict] = {}
    for name, data in parts.items():
        table = tables[name] = get_table(data, None)
        own = SECTION_KEY if SECTION_KEY in table.obs else None
        layout = read_layout(data, "spatial", own, None, keep=np.ones(table.n_obs, bool))
        names = [name] if len(layout.section_names) == 1 else [f"{name}_{part}" for part in layout.section_names]
        table.obs[SECTION_KEY] = pd.Categorical.from_codes(layout.sections, names)
        table.obs[ID_KEY], table.obsm["spatial"] = table.obs_names, layout.coords
        table.var_names_make_unique()
        images = [entry for entry in table.uns.get("spatial", {}).values() if isinstance(entry, dict)]
        libraries |= {name: images[0]} if len(images) == len(names) == 1 else {}
    if len(axes := {table.obsm["spatial"].shape[1] for table in tables.values()}) > 1:
        for table in tables.values():
            table.obsm["spatial"] = table.obsm["spatial"][:, : min(axes)]
    cohort = ad.concat(tables, index_unique=":", merge="same")
    # `concat` would drop the columns that some inputs lack.
    obs = pd.concat([table.obs for table in tables.values()]).set_axis(cohort.obs_names)
    cohort.obs = cohort.obs.join(obs.drop(columns=cohort.obs.columns).apply(_storable))
    cohort.obs[SECTION_KEY] = pd.Categorical(obs[SECTION_KEY], obs[SECTION_KEY].unique())
    most = max(table.n_vars for table in tables.values())
    if cohort.n_vars < 2 <= most:
        raise ValueError("The inputs share no genes. Check that all use the same kind of gene name.")
    if cohort.n_vars < most:
        warn(f"Only the {cohort.n_vars} genes that all inputs share are kept, out of up to {most}.")
    cohort.uns |= {"spatial": libraries} if libraries else {}
    logger.info(f"read {cohort.n_obs} units in {cohort.obs[SECTION_KEY].nunique()} sections")
    return cohort


def _storable(column: pd.Series) -> pd.Series:
    return column if pd.api.types.is_numeric_dtype(column) else column.map(str, na_action="ignore").astype("category")


def _add_sheet(table: AnnData, sheet: pd.DataFrame) -> None:
    def plain(names: pd.Series) -> pd.Index:
        """A spreadsheet drops the zeros before a number."""
        return pd.Index(names.astype(str).str.replace(r"^0+(?=\d+$)", "", regex=True))

    sections = pd.Categorical(table.obs[SECTION_KEY])
    wanted = plain(sections.categories.to_series())
    key = max(sheet, key=lambda name: wanted.isin(plain(sheet[name])).sum())
    ids = plain(sheet[key])
    if len(missing := sections.categories[~wanted.isin(ids)]):
        raise ValueError(
            f"The sample sheet has no row for the sections {missing[:5].tolist()}. Its column {key!r} has "
            f"{sheet[key][:5].tolist()}."
        )
    if (repeated := ids.duplicated() & ids.isin(wanted)).any():
        raise ValueError(f"The sample sheet has several rows for the section {sheet[key][repeated].iloc[0]!r}.")
    rows = sheet.drop(columns=key).set_axis(ids)[~ids.duplicated()].loc[wanted]
    if taken := [name for name in rows if name in table.obs]:
        raise ValueError(f"The data already has the columns {taken} of the sample sheet. Rename or remove them there.")
    for name, column in rows.items():
        text = column.map(str, na_action="ignore").mask(column.isin(["", "NA", "N/A", "#N/A"]))
        numbers = pd.to_numeric(text.astype(str).str.replace(r"(?<=\d),(?!\d{3}$)", ".", regex=True), errors="coerce")
        is_number = (numbers.notna() == text.notna()).all()
        values = numbers.to_numpy() if is_number else pd.Categorical(text, text.dropna().unique())
        table.obs[str(name).replace("/", "_")] = values[sections.codes]
