import gzip
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpxfin.api.config import load_settings

CONFIG = b'epsilon = 2\nhidden = [8, 4]\nsplit_date = 2022-09-07\n[data]\nlabel = "y"\nbounds = { age = [18, 99] }\n'
PIECES = [b"", b"[", b"]]", b"{", b'"', b"\n", b"=", b"nan", b"-", b"1e999", b"\xff", b"\x00", b"true", b"9" * 5000]
UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
import dpxfin
for name in sys.argv[1:]:
    try:
        dpxfin.train(name, label="y", out="run", config=name if name.endswith(".toml") else None)
    except ValueError as error:
        print(str(error)[:200])
"""


@given(st.integers(0, len(CONFIG)), st.sampled_from(PIECES), st.integers(0, 8))
def test_load_settings_names_corrupt_config(tmp_path_factory, position, inserted, removed):
    path = tmp_path_factory.getbasetemp() / "damaged.toml"
    path.write_bytes(CONFIG[:position] + inserted + CONFIG[position + removed :])
    try:
        assert load_settings(path)[0].delta == 1e-8
    except ValueError as error:
        assert "damaged.toml" in str(error)
        assert "\n" not in str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    rows = (b"1" * 999 + b",0\n") * 10_000
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"x,y\n") + gzip.compress(rows.replace(b"1", b"a")) * 500)
    with zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("b.csv", rows * 7)
    (tmp_path / "c.csv").write_text("c," * 100_000 + "y\n")
    (tmp_path / "d.toml").write_text("a." * 400_000 + "a = 1")
    names = sorted(path.name for path in tmp_path.iterdir())
    lines = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, *names], cwd=tmp_path, text=True).splitlines()
    causes = ["unpacks to more", "unpacks to more", "the limit is 2,000", "nested too deeply"]
    assert [cause in line for cause, line in zip(causes, lines, strict=True)] == [True] * 4, lines
