"""The command line that repeats a Python call, for a report's provenance."""

from os import PathLike


def build_command_line(command: str, *arguments: object, **options: object) -> list[str]:
    """Build the command line that is equivalent to a Python call.

    Args:
        command: The subcommand, such as "reproduce dpxfin".
        *arguments: Positional arguments. None is omitted.
        **options: Options. None and False are omitted, and True gives a flag. `history=False` gives --no-history.

    Returns:
        The unquoted tokens. A value that exists only in Python, such as a DataFrame, is shown as its type.

    >>> build_command_line("explain", "run", [], cohort=True, clip_norm=2, history=None)
    ['dpxfin', 'explain', 'run', '<list>', '--cohort', '--clip-norm', '2']
    """

    def format_value(value: object) -> str:
        return str(value) if isinstance(value, str | int | float | PathLike) else f"<{type(value).__name__}>"

    tokens = ["dpxfin", *command.split(), *(format_value(value) for value in arguments if value is not None)]
    for name, value in options.items():
        if name == "history" and value is False:
            tokens.append("--no-history")
        elif value is not None and value is not False:
            tokens += [f"--{name.replace('_', '-')}", *([] if value is True else [format_value(value)])]
    return tokens
