"""`dpxfin inspect`: how a table would be read. It spends no privacy budget, and its result is internal."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dpxfin.api.config import Config, load_settings
from dpxfin.datasets.column_types import infer_column_kind
from dpxfin.datasets.coverage import find_uncovered_inputs
from dpxfin.datasets.currencies import read_usd_rates
from dpxfin.datasets.customers import read_directions
from dpxfin.datasets.features.extraction import FeatureExtractor
from dpxfin.datasets.readers import cells, times
from dpxfin.datasets.readers.amounts import normalize_amounts
from dpxfin.datasets.readers.batches import AmbiguityError
from dpxfin.datasets.readers.evidence import concatenate_cells
from dpxfin.datasets.readers.sources import Batch, Data, DataError, Source, create_batch_source
from dpxfin.datasets.roles import ROLES, suggest_roles
from dpxfin.datasets.schema import (
    AMLWORLD_COLUMNS,
    AMLWORLD_LABEL,
    Column,
    Header,
    Schema,
    Unit,
    infer_schema,
    open_table,
)
from dpxfin.datasets.settings import DataSettings
from dpxfin.federation.settings import TrainingSettings

if TYPE_CHECKING:
    from dpxfin.models.detector import Detector

SAMPLE_ROW_COUNT = 20_000
_TRAINING_FRACTION = 0.7  # by default, `train` holds out the other rows
_AMLWORLD_ROLES = {"From Bank": "bank", "To Bank": "bank", "Account": "account", "Account.1": "counterparty"}
_AMLWORLD_TYPES = {"Timestamp": "time", "Amount Paid": "number", "Amount Received": "number"}
_PLACEHOLDERS = {"number": "0", "text": "0", "time": "2000-01-01"}
_AMBIGUOUS_SETTINGS = {
    "decimal": (".", ","),
    "date_order": ("day-first", "month-first", "year-first"),
    "credit_sign": ("positive", "negative"),
}


@dataclass(frozen=True)
class ColumnSummary:
    """How one column is read.

    Attributes:
        name: The name after `rename`.
        kind: "number", "text" or "time", or "flag" for the label.
        role: "input", "label", "ignored", "identifier", or the `[data]` key that names the column.
        is_used: Whether the model's features depend on the column.
        missing_fraction: The fraction of sampled cells that are missing.
        sample_values: Up to three values, as parsed.
        warnings: Suspected problems, and the error that reading the column would raise.
    """

    name: str
    kind: str
    role: str
    is_used: bool
    missing_fraction: float
    sample_values: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class InspectionResult:
    """The result of `inspect_table`. It holds cell values, so it must stay inside the bank.

    Attributes:
        source: The table's name.
        row_count: The number of rows inspected.
        is_sample: Whether the table has further rows.
        columns: A summary of each column, in file order.
        positives_message: Whether there are enough positives for the configured ε and bank count.
        data_section: A `[data]` section in TOML. For an ambiguous format, it lists the choices as comments.
        mismatches: The differences from the release's schema, or None without a release.
        suggested_roles: Column names by `[data]` key, for the undeclared roles that the customer unit can use.
            `data_section` includes them.
    """

    source: str
    row_count: int
    is_sample: bool
    columns: tuple[ColumnSummary, ...]
    positives_message: str
    data_section: str
    mismatches: tuple[str, ...] | None
    suggested_roles: Mapping[str, str]


def inspect_table(
    data: Data, *, label: str | None = None, config: Config = None, release: str | PathLike[str] | None = None
) -> InspectionResult:
    """Describe how a table would be read, from at most its first 20,000 rows.

    Args:
        data: A file, a directory, a glob pattern, a list of files or a DataFrame.
        label: The label column, unless `config` or `release` names it.
        config: A TOML file or a mapping, as for `train`.
        release: A run or release whose schema the table is compared with.

    Returns:
        The column summaries, the suggested settings and the mismatches.

    Raises:
        ValueError: The table, the config or the release is unreadable, or a setting names an absent column.
    """
    training, settings = load_settings(config, label=label)
    detector = None
    if release is not None:
        from dpxfin.api.scoring import find_shared_release, load_release

        detector = load_release(find_shared_release(release), config=config)
    source, is_sample = _sample_source(
        open_table(data, detector.schema.settings if detector else settings, sample=True)
    )
    ambiguities: list[AmbiguityError] = []
    schema = detector.schema if detector else _infer_schema(source, settings, training.unit, ambiguities)
    header = Header(source, schema.settings.rename)
    # Restrict the schema to the columns that exist, so that absent ones are reported instead of raised.
    present = tuple(column for column in _list_columns(schema) if len(header.match_columns(column.name)) == 1)
    extractor = _create_extractor(source, schema, present)
    batch, labels = extractor.map_values(source.first), None
    message = "Positives were not counted: the label column is unknown or absent. Name it with --label."
    if schema.label and header.match_columns(schema.label):
        try:
            labels = cells.read_labels(batch, header.find_column(schema.label), schema.settings.positive)
            message = _describe_positives(labels, training, len(schema.settings.bank_names), is_sample)
        except DataError as error:
            message = str(error)
    indices = range(len(header.names))
    columns = [_summarize_column(schema, extractor, batch, index, labels, ambiguities) for index in indices]
    if detector is None:
        try:
            extractor.record_formats()
        except AmbiguityError as error:
            ambiguities.append(error)
    for ambiguity in ambiguities:
        column = columns[ambiguity.column]
        columns[ambiguity.column] = replace(column, warnings=tuple(dict.fromkeys([*column.warnings, str(ambiguity)])))
    mismatches = None if detector is None else _list_mismatches(detector, source, header)
    roles = {} if detector or schema.layout == "amlworld" else _suggest_roles(schema.settings, batch, columns)
    section = _format_data_section(schema, columns, roles, {ambiguity.setting for ambiguity in ambiguities})
    return InspectionResult(
        source.name, len(batch.rows), is_sample, tuple(columns), message, section, mismatches, roles
    )


def _list_declared_roles(settings: DataSettings) -> dict[str, str]:
    return {role: name for role in ROLES if (name := getattr(settings, role))}


def _suggest_roles(settings: DataSettings, batch: Batch, columns: Sequence[ColumnSummary]) -> dict[str, str]:
    indices = [index for index, column in enumerate(columns) if column.role in ("input", "identifier")]
    names, samples = [columns[index].name for index in indices], [batch.cells[index] for index in indices]
    return suggest_roles(names, samples, _list_declared_roles(settings))


def _sample_source(source: Source) -> tuple[Source, bool]:
    """Return the first rows as a source of one batch, and whether further rows exist."""
    batches, row_count = [], 0
    max_rows = min(SAMPLE_ROW_COUNT, max(1000, 400_000 // max(len(source.columns), 1)))
    for batch in source.batches():
        batches.append(batch)
        if (row_count := row_count + len(batch.rows)) > max_rows:
            break
    is_sample = source.is_truncated or row_count > max_rows
    arrays = [concatenate_cells(parts)[:max_rows] for parts in zip(*(batch.cells for batch in batches), strict=True)]
    rows = np.concatenate([batch.rows for batch in batches])[:max_rows]
    if batches[-1].source != batches[0].source:  # the rows of several files are numbered consecutively
        rows = np.arange(1, len(rows) + 1)
    sample = pa.record_batch(arrays, names=source.columns)
    return Source(source.name, source.columns, lambda: [(sample, rows)], source.separator), is_sample


def _infer_schema(source: Source, settings: DataSettings, unit: Unit, ambiguities: list[AmbiguityError]) -> Schema:
    """Infer the schema as `train` does, but append each ambiguous column to `ambiguities` and continue."""
    names, resolved = Header(source, settings.rename).names, settings
    while True:
        try:
            return _infer_labelled_schema(source, resolved, unit).model_copy(update={"settings": settings})
        except AmbiguityError as error:
            if any(error.column == earlier.column for earlier in ambiguities):
                raise
            ambiguities.append(error)
            name, kind = names[error.column], infer_column_kind(source.first.cells[error.column])
            update = {"types": resolved.types | {name: kind}, "ignore": (*resolved.ignore, name)}
            resolved = resolved.model_copy(update={error.setting: update[error.setting]})


def _infer_labelled_schema(source: Source, settings: DataSettings, unit: Unit) -> Schema:
    """A table without a known label gets a placeholder label."""
    header = Header(source, settings.rename)
    if settings.label or sum(bool(header.match_columns(name)) for name in (*AMLWORLD_COLUMNS, AMLWORLD_LABEL)) > 5:
        return infer_schema(source, settings, unit)
    names = [*source.columns, "dpxfin placeholder label"]
    batch = pa.record_batch([*source.first.cells, pa.array(np.zeros(len(source.first.rows)))], names=names)
    schema = infer_schema(
        create_batch_source(source.name, names, lambda: [batch]), settings.model_copy(update={"label": names[-1]}), unit
    )
    return schema.model_copy(update={"label": "", "settings": settings})


def _list_columns(schema: Schema) -> tuple[Column, ...]:
    if schema.layout == "table":
        return schema.columns
    return tuple(
        Column.model_validate({"name": name, "kind": _AMLWORLD_TYPES.get(name, "text")}) for name in AMLWORLD_COLUMNS
    )


def _create_extractor(source: Source, schema: Schema, columns: tuple[Column, ...]) -> FeatureExtractor:
    """Create an extractor that reads only `columns`, each on its own, whatever the layout."""
    header = Header(source, schema.settings.rename)
    values = {name: mapping for name, mapping in schema.settings.values.items() if header.match_columns(name)}
    settings = schema.settings.model_copy(update={"values": values})
    update = {"layout": "table", "columns": columns, "elapsed_pairs": (), "settings": settings, "unit": "transaction"}
    has_currency = schema.layout == "amlworld" or settings.currency is not None
    return FeatureExtractor(source, schema.model_copy(update=update), mixed_currencies=has_currency)


def _summarize_column(
    schema: Schema,
    extractor: FeatureExtractor,
    batch: Batch,
    index: int,
    labels: np.ndarray | None,
    ambiguities: list[AmbiguityError],
) -> ColumnSummary:
    header = extractor.header
    name, settings = header.names[index], schema.settings
    column = next((column for column in extractor.schema.columns if header.match_columns(column.name) == [index]), None)
    roles = {"label": schema.label} | _list_declared_roles(settings)
    default_role = "input" if column else "identifier" if name in schema.identifiers else "ignored"
    if column and schema.layout == "amlworld":
        default_role = _AMLWORLD_ROLES.get(column.name, "input")
    role = next((key for key, value in roles.items() if value and index in header.match_columns(value)), default_role)
    if pa.types.is_nested(batch.cells[index].type) or pa.types.is_binary(batch.cells[index].type):
        return ColumnSummary(name, str(batch.cells[index].type), role, False, 0.0, (), ())
    text = cells.clean_text(batch.cells[index])
    is_present = ~cells.is_missing(text)
    warnings: list[str] = []
    kind = column.kind if column else "flag" if role == "label" else infer_column_kind(batch.cells[index])
    values = np.asarray(text.filter(is_present).dictionary_encode().indices)
    samples = text.filter(is_present).unique()[:3].to_pylist()
    try:
        if kind == "number":
            values = extractor.read_numbers(batch, index)[is_present]
            samples = [f"{value:.12g}" for value in values[:3]]
        elif kind == "time":
            values = extractor.read_times(batch, index)[is_present]
            samples = [str(time) for time in values[:3].astype("datetime64[s]")]
        elif role == "direction":
            read_directions(batch, index)
        elif role == "currency":
            read_usd_rates(batch, index)
    except DataError as error:
        if role != "ignored":
            warnings.append(str(error))
            ambiguities += [error] if isinstance(error, AmbiguityError) else []
    if schema.layout == "table" and role == "input" and kind == "text" and len(values):
        present_text = text.filter(is_present)[:2000]
        if cells.is_number(normalize_amounts(present_text), ".").mean() > 0.2:
            warnings.append("text that looks like numbers: set `types` if it is a quantity")
        if times.is_time(present_text).mean() > 0.2:
            warnings.append("text that looks like times: set `types` if it is a time")
        if len(values) >= 100 and values.max() > 0.9 * len(values):
            warnings.append("identifier: nearly every value is distinct")
    if column and labels is not None and _is_label_leak(values, is_present, labels, is_ordered=kind != "text"):
        warnings.append("label leak: this column alone predicts the label")
    return ColumnSummary(
        name, kind, role, column is not None, float(1 - is_present.mean()), tuple(samples), tuple(warnings)
    )


def _is_label_leak(values: np.ndarray, is_present: np.ndarray, labels: np.ndarray, *, is_ordered: bool) -> bool:
    """Return whether a lookup table fitted on the even rows has a balanced accuracy above 0.98 on the odd rows."""
    if min(labels[start::2].tolist().count(label) for start in (0, 1) for label in (False, True)) < 5:
        return False
    if is_ordered and len(values):
        positive_values = values[labels[is_present]]
        edges = [np.quantile(part, np.linspace(0, 1, 21)) for part in (values, positive_values) if len(part)]
        values = np.searchsorted(np.unique(np.concatenate(edges)), values, side="right")
    codes = np.zeros(len(labels), dtype=np.intp)
    codes[is_present] = values + 1
    negative, positive = (
        np.bincount(codes[::2][labels[::2] == label], minlength=codes.max() + 1) for label in (False, True)
    )
    is_correct = (positive / positive.sum() > negative / negative.sum())[codes[1::2]] == labels[1::2]
    return bool((is_correct[labels[1::2]].mean() + is_correct[~labels[1::2]].mean()) / 2 > 0.98)


def _describe_positives(labels: np.ndarray, settings: TrainingSettings, named_bank_count: int, is_sample: bool) -> str:
    from dpxfin.federation.sufficiency import estimate_required_positives

    positive_count, bank_count = int(labels.sum()), named_bank_count or settings.banks or 5
    if not settings.noisy:
        return f"{positive_count:,} positives. These settings add no noise."
    required = estimate_required_positives(settings, bank_count, max(positive_count, 0.5) / (len(labels) + 1))
    minimum, sufficient = required.minimum / _TRAINING_FRACTION, required.full_learning_rate / _TRAINING_FRACTION
    verdict = "too few" if positive_count < minimum else "enough"
    if minimum <= positive_count < sufficient:
        verdict = "enough to train, but noise will limit the model"
    budget = f"σ = {settings.noise_multiplier:g}" if settings.noise_multiplier else f"ε = {settings.epsilon or 1:g}"
    sentences = [
        f"{positive_count:,} positives: {verdict}.",
        f"With {bank_count} banks at {budget}, their count exceeds its noise from about {minimum:,.0f}.",
    ]
    if sufficient > minimum:
        sentences.append(f"Noise lowers the learning rate below about {sufficient:,.0f}.")
    if is_sample:
        sentences.append("Only the sample was counted, so compare these thresholds with the whole table.")
    return " ".join(sentences)


def _list_mismatches(detector: "Detector", source: Source, header: Header) -> tuple[str, ...]:
    schema, batch = detector.schema, source.first
    mismatches, placeholders = [], {}
    for column in _list_columns(schema):
        try:
            if len(header.match_columns(column.name)) != 1:
                raise DataError(f"column {column.name!r} is absent or duplicated. Map it with `rename` under [data].")
            _create_extractor(source, schema, (column,)).extract_features(batch)
        except DataError as error:
            mismatches.append(str(error))
            placeholders[column.name] = pa.repeat(_PLACEHOLDERS[column.kind], len(batch.rows))
    # With a placeholder for each unreadable column, the others can still be compared with the training rows.
    replaced = {index for name in placeholders for index in header.match_columns(name)}
    kept = [index for index in range(len(header.names)) if index not in replaced]
    names = [*(source.columns[index] for index in kept), *placeholders]
    table = pa.record_batch([*(batch.cells[index] for index in kept), *placeholders.values()], names=names)
    readable = Source(source.name, tuple(names), lambda: [(table, batch.rows)], source.separator)
    try:
        extractor = FeatureExtractor(readable, schema)
        values = extractor.extract_features(readable.first).values
        uncovered = find_uncovered_inputs(schema, detector.encoding, [values], readable)
        prefixes = tuple(f"column {name!r}"[:-1] + end for name in placeholders for end in ("'", '"', " ("))
        mismatches += [message for message in uncovered.values() if not message.startswith(prefixes)]
        if schema.history:
            extractor.extract_with_parties(readable.first)
    except DataError as error:  # an absent or invalid role column
        if not any(repr(name) in str(error) for name in placeholders):
            mismatches.append(str(error))
    return tuple(mismatches)


def _format_toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_format_toml(key)} = {_format_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def _format_data_section(
    schema: Schema, columns: Sequence[ColumnSummary], roles: Mapping[str, str], undecided_keys: set[str]
) -> str:
    values = schema.settings.model_dump(mode="json", exclude_defaults=True)
    if schema.layout == "table":
        suspects = [
            column.name
            for column in columns
            if any(text.startswith(("identifier", "label leak")) for text in column.warnings)
        ]
        parties = [roles[role] for role in ("customer", "account", "counterparty") if role in roles]
        ignored = dict.fromkeys([*schema.settings.ignore, *schema.identifiers, *suspects])
        values["ignore"] = [name for name in ignored if name not in parties]
        values["types"] = {
            column.name: column.kind for column in schema.columns if column.name not in (*suspects, *parties)
        }
    lines = [f"{key} = {_format_toml(value)}" for key, value in values.items() if value]
    suggestions = [f"{role} = {_format_toml(name)}  # suggested" for role, name in roles.items()]
    choices = [
        f"# {key} = {_format_toml(value)}  # the file is ambiguous: uncomment one {key}"
        for key, key_values in _AMBIGUOUS_SETTINGS.items()
        if key in undecided_keys
        for value in key_values
    ]
    return "\n".join(["[data]", *lines, *suggestions, *choices])
