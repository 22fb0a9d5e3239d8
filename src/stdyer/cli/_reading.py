"""The commands that work on an earlier result."""

import sys
from pathlib import Path
from typing import Annotated, Any

import stdyer as st
from stdyer._output import check_output, staged

from . import _options as o
from ._options import option
from ._outputs import FIGURES, Outputs, save_figure


def cut(
    source: o.Result,
    n_domains: Annotated[int, option("The number of domains.")],
    output: o.Output,
    key: o.Key = "domain",
    key_added: Annotated[str | None, option("The name of the result. By default such as domain_20.")] = None,
    table_key: o.TableKey = None,
    markers: o.Markers = False,
    table: o.Table = None,
    marker_table: o.MarkerTable = None,
    plot: o.Plot = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Get more or fewer domains from an earlier fit."""
    outputs = Outputs(output, table, marker_table, plot, markers=markers)
    outputs.check(overwrite, source)

    from ._stores import open_inputs

    with open_inputs([source], output) as store:
        st.tl.cut_domains(store.data, n_domains, key=key, key_added=key_added, table_key=table_key)
        outputs.write(store.data, store.writer(table_key), key_added or f"{key}_{n_domains}", table_key)


def compare(
    source: o.Result,
    condition: Annotated[str, option("The column with the conditions.", "--condition", "--condition-key")],
    sample_key: Annotated[str, option("The column that names the donors.")],
    output: Annotated[Path | None, option("A .csv file. By default the table is printed.", "--output", "-o")] = None,
    reference: Annotated[str | None, option("The condition to compare the others with.")] = None,
    covariates: Annotated[list[str] | None, option("A column to adjust for. May be repeated.")] = None,
    measures: Annotated[
        list[str] | None, option("share, instance_size, instance_number or contact; by default all.")
    ] = None,
    key: o.Key = "domain",
    library_key: o.LibraryKey = None,
    table_key: o.TableKey = None,
    plot: o.Plot = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Test which domains differ between conditions, with donors as the replicates."""
    for path, suffixes in ((output, (".csv",)), (plot, FIGURES)):
        if path is not None:
            check_output(path, suffixes, overwrite, source)

    from stdyer.io._tables import write_table

    from ._stores import open_inputs

    options: dict[str, Any] = {"reference": reference, "covariates": covariates or (), "key": key}
    options |= {"library_key": o.column_or_false(library_key), "table_key": table_key}
    options |= {"measures": measures} if measures else {}
    with open_inputs([source]) as store:
        tests = st.tl.compare_domains(store.data, condition, sample_key=sample_key, **options)
    if plot is not None:
        with staged(plot) as path:
            save_figure(path, lambda: st.pl.comparison(tests))
    if output is None:
        return write_table(tests, sys.stdout)
    with staged(output) as path:
        write_table(tests, path, encoding="utf-8-sig")


def report(
    source: o.Result,
    output: Annotated[Path, option("The .html file.", "--output", "-o")],
    key: o.Key = "domain",
    title: Annotated[str | None, option("The heading. By default the input's name.")] = None,
    library_key: o.LibraryKey = None,
    table_key: o.TableKey = None,
    microns_per_unit: o.Microns = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Write a report to open in a browser, and to draw on."""
    check_output(output, (".html",), overwrite, source)

    from ._stores import open_inputs

    options: dict[str, Any] = {"key": key, "title": title or source.stem, "microns_per_unit": microns_per_unit}
    options |= {"library_key": o.column_or_false(library_key), "table_key": table_key, "overwrite": overwrite}
    with open_inputs([source]) as store:
        st.io.write_report(store.data, output, **options)
    print(f"Wrote {output}", file=sys.stderr)
