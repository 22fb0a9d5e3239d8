import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anndata as ad
import numpy as np
import pytest

import stdyer as st
from stdyer.datasets import _published


@pytest.fixture
def server(real, tmp_path, monkeypatch):
    """The published files on a loopback server, and an empty cache."""
    for name, (path, _) in _published._FILES.items():
        (tmp_path / "host" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(real / "as_published" / name, tmp_path / "host" / path)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "host")) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        monkeypatch.setattr(_published, "_HOST", f"http://127.0.0.1:{host.server_port}")
        monkeypatch.setenv("STDYER_DATA_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path
        host.shutdown()


def test_downloads_equal_the_panels_files(server, real):
    mpfc = st.datasets.starmap_mpfc()
    for ours, file in (
        (st.datasets.osmfish(), "osmfish_sscortex"),
        (mpfc[mpfc.obs["section"] == "BZ9"], "starmap_mpfc_BZ9"),
    ):
        theirs = ad.read_h5ad(real / f"{file}.h5ad")
        assert (ours.X != theirs.X).nnz == 0
        assert list(ours.var_names) == list(theirs.var_names)
        assert list(ours.obs["annotation"]) == list(theirs.obs["annotation"])
        np.testing.assert_allclose(ours.obsm["spatial"], theirs.obsm["spatial"], rtol=1e-6)
    assert st.datasets.visium_muscle().n_vars == 33_217
    shutil.rmtree(server / "host")
    assert st.datasets.osmfish().n_obs == 4839


def test_a_corrupt_download_is_refused_and_not_kept(server):
    next((server / "host").rglob("*.loom")).write_bytes(b"not the file")
    with pytest.raises(ValueError, match="SHA256"):
        st.datasets.osmfish()
    assert list((server / "cache").iterdir()) == []


def test_simulated_markers_have_their_fold_change():
    adata = st.datasets.simulate(3000, 3, units="spots", fold_change=3, depth=500)
    counts = adata[:, adata.var["marker_of"] == "D1"].X.toarray().sum(axis=1)
    inside = (adata.obs["truth"] == "D1").to_numpy()
    assert counts[inside].mean() / counts[~inside].mean() == pytest.approx(3, rel=0.07)
    assert adata.X.sum() / 3000 == pytest.approx(500, rel=0.03)
