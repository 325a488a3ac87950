"""Install each code directory under the `dpxfin` namespace. All other settings are in pyproject.toml."""

from setuptools import find_packages, setup

# `tests` is shipped so that `dpxfin trace` can show a formula's tests from a wheel.
SUBPACKAGES = (
    "spec",
    "mechanisms",
    "accounting",
    "reference",
    "runtime",
    "datasets",
    "models",
    "federation",
    "releases",
    "deployment",
    "graph",
    "validation",
    "tests",
)
DIRECTORIES = {"dpxfin": "app"} | {f"dpxfin.{name}": name for name in SUBPACKAGES}

setup(
    package_dir=DIRECTORIES,
    packages=[
        *DIRECTORIES,
        *(f"{package}.{child}" for package, directory in DIRECTORIES.items() for child in find_packages(directory)),
    ],
)
