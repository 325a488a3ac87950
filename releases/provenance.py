"""Which code made a release, and how the running code differs from it."""

import platform
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

from dpxfin.releases.statement import CodeStatement, FeatureStatement, ProvenanceStatement
from dpxfin.spec.traceability import find_source_files, get_source_root

if TYPE_CHECKING:
    from dpxfin.datasets.schema import Schema

# Secret randomness, the accountants, the clipping kernels, and the parsing that assigns rows to units.
GUARANTEE_LIBRARIES = (
    "cryptography",
    "dp-accounting",
    "llvmlite",
    "numba",
    "numpy",
    "pyarrow",
    "randomgen",
    "scipy",
    "torch",
)


def compute_source_digest(root: Path) -> str:
    """Hash the Python source under `root`, which is a checkout or the installed package. Both give the same result.

    Returns:
        The SHA-256 of the lines that `sha256sum` prints for those files, sorted by their path in the repository. Tests
        are left out, and line ends are read as LF.
    """
    lines = (
        f"{sha256(file.read_bytes().replace(b'\r\n', b'\n')).hexdigest()}  {path}\n"
        for path, file in find_source_files(root).items()
        if not path.startswith("tests/")
    )
    return sha256("".join(lines).encode(errors="replace")).hexdigest()


@cache
def describe_running_code() -> CodeStatement:
    """Return the version and the source digest of the installed package, and the versions of its libraries."""
    versions = {"python": platform.python_version()}
    for name in ("dpxfin", *GUARANTEE_LIBRARIES):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    package_version = versions.pop("dpxfin", "unknown")
    return CodeStatement(
        version=package_version, source_sha256=compute_source_digest(get_source_root()), libraries=versions
    )


def build_provenance(schema: "Schema") -> ProvenanceStatement:
    """Record the running code, and the columns behind the unit and the inputs of `schema`."""
    from dpxfin.datasets.features.lineage import list_input_sources, list_unit_columns  # verifying must not load Arrow

    features = tuple(FeatureStatement(name=name, columns=columns) for name, columns in list_input_sources(schema))
    return ProvenanceStatement(code=describe_running_code(), unit_columns=list_unit_columns(schema), features=features)


def list_code_differences(recorded: CodeStatement) -> tuple[str, ...]:
    """Describe each version or digest in which the running code differs from the `recorded` code."""
    expected, actual = (
        {"dpxfin": code.version, "source digest": code.source_sha256, **code.libraries}
        for code in (recorded, describe_running_code())
    )
    return tuple(
        f"{name} is {actual.get(name, 'absent')} here, and {value} in the release"
        for name, value in expected.items()
        if actual.get(name) != value
    )


def describe_code_match(provenance: ProvenanceStatement | None) -> str:
    """Say whether the running code is the code that `provenance` records."""
    if provenance is None:
        return "This release predates provenance: it does not record which code made it."
    if differences := list_code_differences(provenance.code):
        return f"This check ran other code than the release records: {'; '.join(differences)}."
    return f"This check ran the code that the release records: source digest {provenance.code.source_sha256[:12]}."


def list_provenance_facts(provenance: ProvenanceStatement) -> set[str]:
    """Return the versions, the digest and the names in `provenance` that a privacy card must hold, in any wording."""
    code = provenance.code
    names = {repr(name) for feature in provenance.features for name in (feature.name, *feature.columns)}
    versions = {f"{name} {number}" for name, number in {"dpxfin": code.version, **code.libraries}.items()}
    return {f"digest {code.source_sha256}", *versions, *names}


def list_provenance_sections(provenance: ProvenanceStatement) -> list[tuple[str, str]]:
    """Return the title and text of the privacy card's sections on `provenance`."""
    code = provenance.code
    names_by_columns: dict[tuple[str, ...], list[str]] = {}
    for feature in provenance.features:
        if feature.columns != (feature.name,):
            names_by_columns.setdefault(feature.columns, []).append(repr(feature.name))
    parts = [
        f"From {', '.join(map(repr, columns)) or 'no column'}: {', '.join(names)}."
        for columns, names in names_by_columns.items()
    ]
    if plain_names := [repr(feature.name) for feature in provenance.features if feature.columns == (feature.name,)]:
        parts.insert(0, f"From the column of the same name: {', '.join(plain_names)}.")
    libraries = ", ".join(f"{name} {library_version}" for name, library_version in code.libraries.items())
    return [
        ("Features", " ".join(parts)),
        ("Code", f"Assembled by dpxfin {code.version}, with source digest {code.source_sha256}, on {libraries}."),
    ]
