"""The `inspect` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import dpxfin
from dpxfin.cli import shell
from dpxfin.cli.shell import app, handle_command_errors, print_result

if TYPE_CHECKING:
    from dpxfin.api.inspection import InspectionResult


@app.command("inspect")
def inspect_table(
    data: shell.DataPath,
    *,
    label: shell.Label = None,
    config: shell.ConfigPath = None,
    release: Annotated[Path | None, Option(metavar="RUN", help="List mismatches with this model's schema.")] = None,
    json: shell.Json = False,
) -> None:
    """Show how a table would be read. No budget is spent."""
    with handle_command_errors():
        result = dpxfin.inspect_table(data, label=label, config=config, release=release)
    print_result(result, _format_inspection(result), json, passed=not result.mismatches)


def _format_inspection(result: "InspectionResult") -> str:
    scope = "a sample of the first" if result.is_sample else "all"
    width = max(len("Column"), *(len(column.name) for column in result.columns))
    lines = [
        f"{result.source}: {scope} {result.row_count:,} rows (internal)\n",
        f"{'Column':<{width}}  Type    Role          Used  Missing  Sample values",
    ]
    for column in result.columns:
        samples = ", ".join(repr(value[:30]) for value in column.sample_values)
        lines.append(
            f"{column.name:<{width}}  {column.kind:<8}{column.role:<14}{'yes' if column.is_used else 'no':<6}"
            f"{column.missing_fraction:>7.1%}  {samples}"
        )
        lines += [f"    warning: {warning}" for warning in column.warnings]
    lines += ["", result.positives_message, "", result.data_section]
    if result.mismatches is not None:
        lines += ["", f"Mismatches with the release: {len(result.mismatches)}", *result.mismatches]
    return "\n".join(lines)
