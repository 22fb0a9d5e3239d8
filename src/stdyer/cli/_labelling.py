"""The commands that label tissue."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import stdyer as st
from stdyer._output import check_output, staged

from . import _options as o
from ._options import option
from ._outputs import FIGURES, Outputs, save_figure, summarise


def run(
    inputs: o.Inputs,
    output: o.Output,
    n_domains: Annotated[int | None, option("The number of domains. By default it is chosen.")] = None,
    samples: o.Samples = None,
    labels: Annotated[Path | None, option("Learn from labels in a .csv or .geojson file.", exists=True)] = None,
    labels_column: Annotated[str | None, option("The column of that file with the labels.")] = None,
    labels_section: Annotated[str | None, option("The section that it describes, in a cohort.")] = None,
    skip_unknown: Annotated[bool, option("Pass over its names that match no unit.", "--skip-unknown")] = False,
    labels_key: Annotated[str | None, option("Learn from the labels in this column of obs.")] = None,
    restrict_to: Annotated[list[str] | None, option("Fit only inside COLUMN=LABEL. May be repeated.")] = None,
    method: Annotated[str, typer.Option(help="stdyer or srdgn.")] = "stdyer",
    preset: Annotated[str | None, option("paper, for the settings of the method's paper.")] = None,
    setting: Annotated[list[str] | None, option("Any other setting, as NAME=VALUE. May be repeated.")] = None,
    layer: o.Layer = None,
    use_rep: o.UseRep = None,
    spatial_key: o.SpatialKey = "spatial",
    library_key: o.LibraryKey = None,
    batch_key: o.BatchKey = None,
    connectivity_key: o.ConnectivityKey = None,
    stack: o.Stack = False,
    table_key: o.TableKey = None,
    n_neighbors: Annotated[int | None, option("Neighbours of each unit. By default it is chosen.")] = None,
    radius: Annotated[float | None, option("Use all neighbours within this distance.")] = None,
    key_added: Annotated[str, typer.Option(help="The name of the result.")] = "domain",
    markers: o.Markers = False,
    table: o.Table = None,
    marker_table: o.MarkerTable = None,
    plot: o.Plot = None,
    report: o.Report = None,
    microns_per_unit: o.Microns = None,
    seed: o.Seed = 0,
    accelerator: o.Accelerator = "auto",
    devices: Annotated[int | None, option("Devices on each node. By default one, or those of torchrun.")] = None,
    num_nodes: Annotated[int, typer.Option(help="Nodes of a SLURM job.")] = 1,
    strategy: Annotated[str | None, option("How several devices are launched: ddp or ddp_spawn.")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Find the domains of one input or of a cohort, and write a copy that holds them."""
    outputs = Outputs(output, table, marker_table, plot, report, markers, microns_per_unit)
    outputs.check(overwrite, *inputs, samples, labels)
    if outputs.needs_markers and use_rep is not None:
        raise ValueError("--markers needs a fit on the genes, so it cannot be combined with --use-rep.")
    if labels is not None and labels_key is not None:
        raise ValueError("--labels and --labels-key both give labels. Pass one.")
    options = {name: _parse(value) for name, value in _pairs(setting, "--setting")}
    options |= {
        name: value for name, value in {"n_neighbors": n_neighbors, "radius": radius}.items() if value is not None
    }
    if inside := _pairs(restrict_to, "--restrict-to"):
        if len({column for column, _ in inside}) > 1:
            raise ValueError("Each --restrict-to must name the same column.")
        options["restrict_to"] = inside[0][0], [label for _, label in inside]

    from torch import distributed

    from ._stores import open_inputs

    with open_inputs(inputs, output, samples, connectivity_key) as store:
        keys = store.keys(layer, use_rep, spatial_key, library_key, batch_key, connectivity_key, stack, table_key)
        if labels is not None:
            reading: dict[str, Any] = {"column": labels_column, "section": labels_section, "skip_unknown": skip_unknown}
            labels_key = st.io.read_labels(
                store.data, labels, library_key=keys["library_key"], table_key=table_key, **reading
            )
        options |= {"method": method, "preset": preset, "key_added": key_added, "labels_key": labels_key, "rng": seed}
        options |= {
            "accelerator": accelerator,
            "devices": "auto" if devices is None else devices,
            "num_nodes": num_nodes,
            "strategy": strategy,
        }
        st.tl.spatial_domains(store.data, n_domains, **keys, **options)
        if not distributed.is_initialized() or distributed.get_rank() == 0:
            outputs.write(store.data, store.writer(table_key), key_added, table_key, rng=seed, accelerator=accelerator)


def _pairs(values: list[str] | None, flag: str) -> list[tuple[str, str]]:
    if any("=" not in value for value in values or []):
        raise ValueError(f"{flag} needs a name, an equals sign and a value, but got {values}.")
    return [(value.partition("=")[0], value.partition("=")[2]) for value in values or []]


def _parse(value: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return value


def transfer(
    inputs: o.Inputs,
    reference: Annotated[Path, option("Fitted or annotated data, or a saved model's folder.", exists=True)],
    output: o.Output,
    key: Annotated[str, typer.Option(help="The reference's result, or the column with its annotation.")] = "domain",
    samples: o.Samples = None,
    layer: o.Layer = None,
    use_rep: o.UseRep = None,
    spatial_key: o.SpatialKey = "spatial",
    library_key: o.LibraryKey = None,
    batch_key: o.BatchKey = None,
    connectivity_key: o.ConnectivityKey = None,
    stack: o.Stack = False,
    table_key: o.TableKey = None,
    reference_table_key: Annotated[str | None, option("The table of a reference that has several.")] = None,
    key_added: Annotated[str | None, option("The name of the result. By default that of --key.")] = None,
    markers: o.Markers = False,
    table: o.Table = None,
    marker_table: o.MarkerTable = None,
    plot: o.Plot = None,
    report: o.Report = None,
    microns_per_unit: o.Microns = None,
    accelerator: o.Accelerator = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Label new sections with the domains of a reference."""
    outputs = Outputs(output, table, marker_table, plot, report, markers, microns_per_unit)
    outputs.check(overwrite, *inputs, samples, reference)

    from ._stores import open_inputs, open_reference

    with open_inputs(inputs, output, samples, connectivity_key) as store, open_reference(reference) as known:
        keys = store.keys(layer, use_rep, spatial_key, library_key, batch_key, connectivity_key, stack, table_key)
        keys |= {"key": key, "key_added": key_added, "reference_table_key": reference_table_key}
        st.tl.transfer_domains(store.data, known, accelerator=accelerator, **keys)
        outputs.write(store.data, store.writer(table_key), key_added or key, table_key, accelerator=accelerator)


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The figure.")] = Path("stdyer-demo.png"),
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Find the domains of simulated tissue, offline, and save a figure."""
    check_output(output, FIGURES, overwrite)
    adata = st.datasets.simulate(rng=seed)
    st.tl.spatial_domains(adata, rng=seed)
    st.tl.svg_ig(adata, rng=seed)
    with staged(output) as path:
        save_figure(path, lambda: st.pl.domains(adata, truth_key="truth"))
    summarise(adata, "domain", markers=True)
    agreement = st.metrics.evaluate(adata, truth_key="truth").loc["pooled", "ari"]
    print(f"ARI against the simulated domains: {agreement:.2f}\nWrote {output}", file=sys.stderr)
