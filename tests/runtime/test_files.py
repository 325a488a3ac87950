import pytest

from dpxfin.runtime.files import require_new_path, stage_output, write_atomically


def test_staged_output_is_discarded_on_failure(tmp_path):
    path = tmp_path / "output.txt"
    write_atomically(path, "original")
    with pytest.raises(OSError, match="disk full"), stage_output(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("disk full")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "original")


@pytest.mark.parametrize("name", ["ledger.jsonl", "ledger.checkpoint"])
def test_overwrite_never_permits_replacing_ledger(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match="already exists"):
        require_new_path(tmp_path / name, overwrite=True)
