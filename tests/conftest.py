from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

import dpxfin
from dpxfin.cli import app
from dpxfin.datasets.simulator import simulate

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

PUBLIC_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def public_data():
    """Find a public data file, which the project may not carry, or skip the test."""

    def find_file(name):
        path = PUBLIC_DATA / name
        if not path.exists():
            pytest.skip(f"needs the public data file {name}, which is not part of the project")
        return path

    return find_file


@pytest.fixture(scope="session")
def payments():
    """A small simulated table in the AMLworld layout, with enough positives to learn from. Do not change it."""
    return simulate(6000, seed=0, prevalence=0.2).to_frame()


@pytest.fixture(scope="session")
def payments_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "payments.csv"
    simulate(6000, seed=0, prevalence=0.2).write(path)
    return path


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, payments_file):
    """A private run. Copy it before changing it."""
    return dpxfin.train(payments_file, out=tmp_path_factory.mktemp("runs") / "run", epsilon=4, config={"rounds": 6})


@pytest.fixture
def cli():
    def invoke_cli(*words):
        return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)

    return invoke_cli


@pytest.fixture(scope="session", autouse=True)
def isolated_state_directory(tmp_path_factory):
    """Keep the default ledger of test runs out of the user's own state directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def use_small_chunks(monkeypatch):
    """Return a function after which a table of a few thousand rows is read in chunks, through temporary files."""

    def patch_limits():
        monkeypatch.setattr("dpxfin.datasets.unit_partitions.MAX_PARTITION_ROWS", 1500)
        monkeypatch.setattr("dpxfin.datasets.readers.sources._BATCH_CELLS", 9000)
        monkeypatch.setattr("dpxfin.datasets.readers.joining._BATCH_FLOAT_COUNT", 9000)
        monkeypatch.setattr("dpxfin.runtime.batch_spool.MAX_MEMORY_BYTES", 20_000)

    return patch_limits
