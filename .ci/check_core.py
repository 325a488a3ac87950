"""Check an environment that holds only the core wheel: its size, its modules and the examples in their docstrings."""

import doctest
import os
import pkgutil
import sys
from contextlib import chdir
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import dpxfin

MAX_MEGABYTES = 350

assert not any(map(find_spec, ("torch", "pandas", "sklearn", "dpxfin.federation")))
assert "MEC-1" in dpxfin.spec.load_formulas()
example_count = 0
for module in pkgutil.walk_packages(dpxfin.__path__, "dpxfin."):
    if module.name not in ("dpxfin.adapters.opacus", "dpxfin.adapters.sklearn"):
        with TemporaryDirectory() as directory, chdir(directory):
            failed_count, attempted_count = doctest.testmod(import_module(module.name), optionflags=doctest.ELLIPSIS)
        assert failed_count == 0, module.name
        example_count += attempted_count
megabytes = sum(Path(root, name).lstat().st_size for root, _, names in os.walk(sys.prefix) for name in names) / 1e6
sys.stdout.write(f"dpxfin-core: {example_count} examples passed, in an environment of {megabytes:.0f} MB\n")
assert example_count > 0
assert megabytes <= MAX_MEGABYTES
