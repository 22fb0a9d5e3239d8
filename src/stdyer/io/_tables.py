"""Tables that pass through a spreadsheet."""

import csv
import zipfile
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

# A spreadsheet runs a cell that begins like this, unless an apostrophe comes first.
_FORMULA = r"'*[=+\-@\t\r]"


def read_table(path: Path) -> pd.DataFrame:
    """Every cell as stripped text, without empty rows and columns, titles and comments."""
    if zipfile.is_zipfile(path):
        raise ValueError(f"{path} is a workbook. Save it as CSV.")
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    lines = str(text or "").splitlines(keepends=True)
    delimiter = max(",;\t", key=lambda mark: sum(len(row) > 1 for row in csv.reader(lines[:50], delimiter=mark)))
    cells = pd.DataFrame(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)).fillna("")
    cells = cells.apply(lambda column: column.str.strip().str.replace(f"^'(?={_FORMULA})", "", regex=True))
    filled = cells != ""
    is_header = (filled.sum(axis=1) > 1) & ~cells.iloc[:, :1].sum(axis=1).astype(str).str.startswith("#")
    if not is_header.any():
        raise ValueError(f"{path} is not a table with two or more columns.")
    cells, filled = cells[is_header.argmax() :], filled[is_header.argmax() :]
    cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]
    names = pd.Index(cells.iloc[0])
    if names.duplicated().any():
        raise ValueError(f"{path} has several columns called {names[names.duplicated()][0]!r}, or a row with too many.")
    return cells[1:].set_axis(names, axis=1).reset_index(drop=True)


def write_table(table: pd.DataFrame, target: Any, **options: Any) -> None:
    """As CSV in which text stays text."""

    def guarded(values: pd.Series) -> pd.Series:
        if pd.api.types.is_numeric_dtype(values):
            return values
        codes, names = pd.factorize(values)
        names = pd.Index(names).astype(str)
        names = names.where(~names.str.match(_FORMULA), "'" + names)
        return pd.Series(pd.Categorical.from_codes(codes, names), values.index)

    table = table.apply(guarded).set_axis(guarded(table.columns.to_series()).astype(str), axis=1)
    table.to_csv(target, index=False, lineterminator="\n", **{"float_format": "%.6g"} | options)
