import os
import signal
import subprocess
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import stdyer as st

DATA = Path(os.environ.get("STDYER_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
SEED = int(os.environ.get("STDYER_TEST_SEED", 0))
QUICK = {"steps_per_round": 10}


def domains(data, n_domains=4, **options):
    """The labels of a quick fit."""
    st.tl.spatial_domains(data, n_domains, **QUICK | options)
    return np.asarray(data.obs["domain"]).astype(int)


def ari(truth, labels):
    known = np.asarray(pd.notna(truth))
    return adjusted_rand_score(np.asarray(truth)[known], np.asarray(labels)[known])


def best_f1(members, labels):
    members, labels = np.asarray(members), np.asarray(labels)
    return max(2 * (members & (labels == d)).sum() / (members.sum() + (labels == d).sum()) for d in set(labels))


def keys(adata):
    return [list(part.keys()) for part in (adata.obs, adata.var, adata.obsm, adata.varm, adata.obsp, adata.uns)]


@contextmanager
def others_may_warn():
    """For calls into other libraries, whose warnings are not ours to fix."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


posix_only = pytest.mark.skipif(os.name == "nt", reason="needs signals, permissions or fork")


def run(*command, timeout=240, **options):
    """Run a program, and leave none of its processes behind."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **pipes, **options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            with suppress(ProcessLookupError):
                process.kill() if os.name == "nt" else os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def as_spatialdata(adata, scale=1.0):
    """Circles for each section, stored `scale` times too small, and a table without coordinates."""
    import spatialdata as sd
    from spatialdata.models import ShapesModel, TableModel
    from spatialdata.transformations import Scale

    table = adata.copy()
    points = table.obsm.pop("spatial")
    table.obs["instance"] = np.arange(table.n_obs) + 100
    shapes = {}
    for name, rows in table.obs.groupby("section", observed=True).indices.items():
        to_global = {"global": Scale([scale, 1.0], axes=("x", "y"))}
        shapes[name] = ShapesModel.parse(
            points[rows] / [scale, 1], geometry=0, radius=2.0, index=rows + 100, transformations=to_global
        )
    table = TableModel.parse(table, region=list(shapes), region_key="section", instance_key="instance")
    return sd.SpatialData(shapes=shapes, tables={"table": table})
