"""What a reader needs to reproduce a report."""

import os
import platform
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from pydantic import JsonValue

from dpxfin.validation.reporting.results import to_json_value

_PACKAGES = ("dpxfin", "numpy", "scipy", "pandas", "torch", "opacus", "dp-accounting", "statsmodels", "scikit-learn")


@dataclass(frozen=True)
class Provenance:
    """How a report was produced.

    Attributes:
        command: The command line, quoted for a POSIX shell.
        settings: The settings, as JSON values.
        versions: The versions of Python, the system and the libraries.
    """

    command: str
    settings: Mapping[str, JsonValue]
    versions: Mapping[str, str]

    @classmethod
    def capture(
        cls,
        arguments: Sequence[str | float | os.PathLike[str]],
        settings: object = None,
        *,
        packages: Sequence[str] = (),
    ) -> "Provenance":
        """Record a command with its settings and the installed versions.

        Args:
            arguments: The command's unquoted tokens.
            settings: A mapping, dataclass or pydantic model.
            packages: Further distributions whose versions to record.

        Raises:
            ValueError: `settings` has another type.

        >>> Provenance.capture(["dpxfin", "train", "my data.csv", "--epsilon", 1]).command
        "dpxfin train 'my data.csv' --epsilon 1"
        """
        recorded = {} if settings is None else to_json_value(settings)
        if not isinstance(recorded, dict):
            raise ValueError(f"settings is a {type(settings).__name__}. Give a mapping, dataclass or pydantic model.")
        versions = {"Python": platform.python_version(), "System": f"{platform.system()} {platform.machine()}"}
        for package in (*_PACKAGES, *packages):
            with suppress(PackageNotFoundError):
                versions[package] = version(package)
        return cls(shlex.join(map(str, arguments)), recorded, versions)
