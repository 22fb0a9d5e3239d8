"""What a command writes. Paths are checked before the work, and no file appears unless all can."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stdyer._keys import Keys
from stdyer._output import check_output, is_zarr, staged

FIGURES = (".png", ".pdf", ".svg", ".jpg")
_SUFFIXES = {
    "output": (".h5ad", ".zarr"),
    "table": (".csv", ".geojson"),
    "marker_table": (".csv",),
    "plot": FIGURES,
    "report": (".html",),
}


@dataclass(frozen=True)
class Outputs:
    """The files that were asked for."""

    output: Path | None = None
    table: Path | None = None
    marker_table: Path | None = None
    plot: Path | None = None
    report: Path | None = None
    markers: bool = False
    microns_per_unit: float | None = None

    @property
    def paths(self) -> dict[str, Path]:
        """Of each kind."""
        return {name: path for name in _SUFFIXES if (path := getattr(self, name)) is not None}

    @property
    def needs_markers(self) -> bool:
        """Whether the genes are to be ranked."""
        return self.markers or self.marker_table is not None

    def check(self, overwrite: bool, *inputs: Path | None) -> None:
        """Refuse what could not be written. Output may lie in a vendor's folder, which is never copied."""
        stores = [
            path for path in inputs if path is not None and (path.is_file() or path.suffix == ".zarr" or is_zarr(path))
        ]
        for name, path in self.paths.items():
            others = [other for own, other in self.paths.items() if own != name]
            if path.resolve() in map(Path.resolve, others):
                raise ValueError(f"{path} is named for two outputs.")
            check_output(path, _SUFFIXES[name], overwrite, *stores, *others)

    def write(
        self, data: Any, write_data: Callable[[Path], None] | None, key: str, table_key: str | None, **ranking: Any
    ) -> None:
        """Write them, and print a row for each domain."""
        import stdyer as st
        from stdyer._input import get_table
        from stdyer.io._tables import write_table

        keys = {"key": key, "table_key": table_key}
        if self.needs_markers:
            st.tl.svg_ig(data, **keys, **ranking)  # type: ignore[arg-type]
        table, scaled = get_table(data, table_key), keys | {"microns_per_unit": self.microns_per_unit}
        writers: dict[str, Any] = {
            "output": write_data,
            "table": lambda path: st.io.write_labels(data, path, **keys),  # type: ignore[arg-type]
            "marker_table": lambda path: write_table(_marker_table(table), path, encoding="utf-8-sig"),
            "plot": lambda path: save_figure(path, lambda: st.pl.domains(data, **scaled)),  # type: ignore[arg-type]
            "report": lambda path: st.io.write_report(data, path, **scaled),  # type: ignore[arg-type]
        }
        with ExitStack() as stack:
            for name, path in self.paths.items():
                writers[name](stack.enter_context(staged(path)))
        summarise(table, key, self.needs_markers)
        print(f"Wrote {', '.join(map(str, self.paths.values()))}", file=sys.stderr)


def _marker_table(table: Any) -> Any:
    import scanpy as sc

    markers = sc.get.rank_genes_groups_df(table, None, key="svg_ig").drop(columns=["pvals", "pvals_adj"])
    return markers.rename(columns={"group": "domain", "names": "gene", "scores": "score"})


def save_figure(path: Path, draw: Callable[[], Any]) -> None:
    """Without a display."""
    import matplotlib

    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    draw()
    plt.savefig(path, dpi=200, bbox_inches="tight")
    plt.close()


def summarise(table: Any, key: str, markers: bool) -> None:
    """Print each domain's size, confidence and markers, separated by tabs."""
    from stdyer.io._tables import write_table

    summary = table.obs.groupby(key, observed=True).size().to_frame("units")
    if Keys(key).confidence in table.obs:
        summary["confidence"] = table.obs.groupby(key, observed=True)[Keys(key).confidence].mean()
    if markers:
        genes = table.uns["svg_ig"]["names"]
        summary["markers"] = [", ".join(genes[name][:5]) if name in genes.dtype.names else "" for name in summary.index]
    write_table(summary.reset_index(), sys.stdout, sep="\t", float_format="%.2f")
