"""The command line. Heavy modules are imported inside the commands, so that `--help` answers at once."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from stdyer._keys import Keys
from stdyer._output import check_output, staged

app = typer.Typer(
    help="Find spatial domains in spatial transcriptomics.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]
_Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]


def _option(description: str, *names: str) -> Any:
    return typer.Option(*names, help=description, show_default=False)


@app.command()
def run(
    source: Annotated[Path, typer.Argument(metavar="INPUT", exists=True, help="An .h5ad file or a .zarr store.")],
    output: Annotated[Path, _option("A copy of the input with the results: .h5ad or .zarr.", "--output", "-o")],
    n_domains: Annotated[int | None, _option("The number of domains. By default it is chosen.")] = None,
    labels_key: Annotated[str | None, _option("A column with your own labels for some units, to learn from.")] = None,
    method: Annotated[str, typer.Option(help="stdyer or srdgn.")] = "stdyer",
    layer: Annotated[str | None, _option("Read this layer, and not X.")] = None,
    use_rep: Annotated[str | None, _option("Read this entry of obsm or column of obs, and not the expression.")] = None,
    spatial_key: Annotated[str, typer.Option(help="The entry of obsm with the coordinates.")] = "spatial",
    library_key: Annotated[str | None, _option("The column that names the sections, or False for one.")] = None,
    batch_key: Annotated[str | None, _option("The column of batches, or False. By default the sections.")] = None,
    stack: Annotated[bool, _option("Link consecutive, aligned sections.", "--stack")] = False,
    table_key: Annotated[str | None, _option("The table of a SpatialData store that has several.")] = None,
    n_neighbors: Annotated[int | None, _option("Neighbours of each unit. By default it is chosen.")] = None,
    radius: Annotated[float | None, _option("Use all neighbours within this distance.")] = None,
    key_added: Annotated[str, typer.Option(help="The name of the result.")] = "domain",
    markers: Annotated[bool, _option("Also rank each domain's marker genes.", "--markers")] = False,
    plot: Annotated[Path | None, _option("Save a figure: .png, .pdf or .svg.")] = None,
    seed: _Seed = 0,
    accelerator: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    devices: Annotated[int | None, _option("Devices on each node. By default one, or those of torchrun.")] = None,
    num_nodes: Annotated[int, typer.Option(help="Nodes of a SLURM job.")] = 1,
    overwrite: _Overwrite = False,
) -> None:
    """Find the domains of a file, and write a copy that holds them."""
    check_output(output, (".h5ad", ".zarr"), overwrite, source)
    if plot is not None:
        check_output(plot, _FIGURES, overwrite, source, output)
    if markers and use_rep is not None:
        raise ValueError("--markers needs a fit on the genes, so it cannot be combined with --use-rep.")

    from torch import distributed

    import stdyer as st
    from stdyer._input import get_table

    from ._stores import open_store

    with open_store(source, output) as store:
        st.tl.spatial_domains(
            store.data,
            n_domains,
            labels_key=labels_key,
            method=method,  # type: ignore[arg-type]
            layer=layer,
            use_rep=use_rep,
            spatial_key=spatial_key,
            library_key=False if library_key == "False" else library_key,
            batch_key=False if batch_key == "False" else batch_key,
            stack=stack,
            table_key=table_key,
            key_added=key_added,
            rng=seed,
            accelerator=accelerator,
            devices="auto" if devices is None else devices,
            num_nodes=num_nodes,
            n_neighbors=n_neighbors,
            radius=radius,
        )
        if distributed.is_initialized() and distributed.get_rank() > 0:
            return
        if markers:
            st.tl.svg_ig(store.data, key=key_added, table_key=table_key, rng=seed, accelerator=accelerator)
        with staged(output) as path:
            store.write(path, table_key)
        if plot is not None:
            _save_figure(plot, store.data, key=key_added, table_key=table_key)
        _summarise(get_table(store.data, table_key), key_added, markers)
    print(f"Wrote {output}" + ("" if plot is None else f" and {plot}"))


@app.command()
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The figure.")] = Path("stdyer-demo.png"),
    seed: _Seed = 0,
    overwrite: _Overwrite = False,
) -> None:
    """Find the domains of simulated tissue, offline, and save a figure."""
    check_output(output, _FIGURES, overwrite)

    import stdyer as st

    adata = st.datasets.simulate(rng=seed)
    st.tl.spatial_domains(adata, rng=seed)
    st.tl.svg_ig(adata, rng=seed)
    _save_figure(output, adata, truth_key="truth")
    _summarise(adata, "domain", markers=True)
    print(
        f"ARI against the simulated domains: {st.metrics.evaluate(adata, truth_key='truth').loc['pooled', 'ari']:.2f}"
    )
    print(f"Wrote {output}")


_FIGURES = (".png", ".pdf", ".svg", ".jpg")


def _save_figure(output: Path, data: Any, **options: Any) -> None:
    import matplotlib

    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    import stdyer as st

    st.pl.domains(data, **options)
    with staged(output) as path:
        plt.savefig(path, dpi=200, bbox_inches="tight")
    plt.close()


def _summarise(adata: Any, key: str, markers: bool) -> None:
    summary = adata.obs.groupby(key, observed=True)[Keys(key).confidence].agg(units="size", confidence="mean")
    if markers:
        summary["markers"] = [", ".join(adata.uns["svg_ig"]["names"][domain][:5]) for domain in summary.index]
    print(summary.reset_index().to_string(index=False, float_format="{:.2f}".format))


def main() -> None:
    """Run the command line, and report a user's mistake in one line."""
    # Exiting, and not dying, removes half-written output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app()
    except (ValueError, KeyError, TypeError, OSError, MemoryError, FloatingPointError) as error:
        message = error.args[0] if isinstance(error, KeyError) else error
        sys.exit(f"Error: {' '.join(str(message).split())}")
