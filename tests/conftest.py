import signal
import sys
import warnings

import matplotlib
import pytest
from helpers import DATA, QUICK, SEED
from hypothesis import settings

import stdyer as st
from stdyer import cli

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


def pytest_configure(config):
    """`STDYER_TEST_SEED` moves the default seed of every fit, to show that no threshold rests on a lucky one."""
    for function in (st.tl.spatial_domains, st.model.DomainModel.__init__):
        function.__kwdefaults__["rng"] = SEED


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(scope="session")
def _tissue():
    return st.datasets.simulate(900, 4, n_genes=80)


@pytest.fixture
def adata(_tissue):
    return _tissue.copy()


@pytest.fixture(scope="session")
def _fitted(_tissue):
    return st.tl.spatial_domains(_tissue, 4, copy=True, **QUICK)


@pytest.fixture
def fitted(_fitted):
    return _fitted.copy()


@pytest.fixture(scope="session")
def real():
    """The folder of real data, which is not part of the repository."""
    if not DATA.is_dir():
        pytest.skip("set STDYER_TEST_DATA to the folder of real data")
    return DATA


@pytest.fixture
def published(real, monkeypatch):
    """Fills the download cache of `stdyer.datasets`."""
    monkeypatch.setenv("STDYER_DATA_DIR", str(real / "as_published"))
    return real / "as_published"


@pytest.fixture
def log(capsys):
    return lambda: capsys.readouterr().err


@pytest.fixture
def stdyer(monkeypatch, tmp_path):
    """Runs the command line in this process, and returns its exit status or message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["stdyer", *map(str, arguments)])
        with warnings.catch_warnings(action="always"), pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    return call
