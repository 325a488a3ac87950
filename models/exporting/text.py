"""The ONNX nodes that normalize and hash text as the readers do.

A release knows most categories only by their hash, so the graph cannot hold a vocabulary. It computes each cell's
CRC-32 instead, from which both the hash bucket and every lookup follow. Standard ONNX cannot split a string into
characters, so this takes ONNX Runtime's Tokenizer.
"""

import re
import unicodedata
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpxfin.datasets.readers.cells import MISSING_MARKERS
from dpxfin.models.exporting.builder import GraphBuilder, Operand, Tensor, describe_tensor

_MISSING_PATTERN = rf"(?i)\s*({'|'.join(map(re.escape, sorted(MISSING_MARKERS)))})\s*"
# These three patterns match the cells that `normalize_code` rewrites. The graph rejects those of the last.
_NUMERIC_CODE_PATTERN = r"\s*'?[-+]?\d+([.,](0{1,2}|0{4,}))?\.?\s*"
_GROUPED_CODE_PATTERN = r"\s*[1-9]\d{0,2}((,\d{3})+|(\.\d{3})+|('\d{3})+|(’\d{3})+|( \d{3})+)FRACTION\.?\s*"
_FORMULA_PATTERN = r'(?s)\s*=".*'
_IDENTIFIER_PATTERN = r"\s*[0-9A-Za-z_-]+\s*"
# These combining characters mostly occur in text that is not normalized, which NFKC would compose.
_DECOMPOSED_PARTS = re.compile("[\u0300-\u036f\u0653-\u0655\u1161-\u11c2\u3099\u309a]")
_CRC_MASK = 0xFFFFFFFF
_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), _CRC_MASK) ^ _CRC_MASK for byte in range(256)], dtype=np.int64)


@dataclass(frozen=True)
class TextDigest:
    """Tensors of shape [row_count, 1] that describe one text column.

    Attributes:
        key: The CRC-32 of the result of `normalize_category`.
        code: The CRC-32 of the result of `normalize_code`, or for an id column of `read_identifiers`.
        is_missing: Whether the cell is one of `MISSING_MARKERS`.
        is_valid: Whether the graph normalizes the cell as the readers do.
    """

    key: Tensor
    code: Tensor
    is_missing: Tensor
    is_valid: Tensor


def add_text_digests(
    builder: GraphBuilder, columns: Sequence[Tensor], id_columns: Collection[Tensor]
) -> dict[Tensor, TextDigest]:
    """Digest all text columns together, so that the graph holds one table of characters.

    Args:
        builder: The graph.
        columns: String tensors, each of shape [row_count, 1].
        id_columns: Those of `columns` that hold bank or account ids.

    Returns:
        Each column's digest.
    """
    add, is_id = builder.add_node, np.array([column in id_columns for column in columns])

    def match_pattern(pattern: str) -> Tensor:
        return add("RegexFullMatch", texts, pattern=pattern)

    def count_flags(flags: Tensor, *, reverse: bool = False) -> Tensor:
        return add("CumSum", builder.add_cast(flags, np.int64), 2, reverse=int(reverse))

    def has_started(flags: Tensor) -> Tensor:
        return add("Greater", count_flags(flags), 0)

    def is_character(character: str) -> Tensor:
        return add("Equal", characters, ord(character))

    def mask_characters(flags: Tensor) -> Tensor:
        return add("Where", flags, characters, 0)

    # The appended space gives an empty cell a token, and trimming removes it with the padding.
    texts = add("Concat", *columns, axis=1)
    padded = add("StringConcat", texts, np.array(" ", dtype=object))
    tokens = add("Tokenizer", padded, domain="com.microsoft", separators=[""], mark=0, mincharnum=1, pad_value=" ")
    table = _build_character_table()
    characters = add(  # [row_count, column_count, length]
        "LabelEncoder", tokens, domain="ai.onnx.ml", keys_strings=[*table], values_int64s=[*table.values()]
    )

    is_visible = add("Greater", characters, ord(" "))
    remaining_counts = count_flags(is_visible, reverse=True)
    is_trimmed = add("And", has_started(is_visible), add("Greater", remaining_counts, 0))
    is_last_period = add("And", is_character("."), add("Equal", remaining_counts, 1))
    keys = mask_characters(add("And", is_trimmed, add("Not", is_last_period)))

    is_integer_part = add("Not", has_started(add("Or", is_character("."), is_character(","))))
    is_any_digit = add("And", add("GreaterOrEqual", characters, ord("0")), add("LessOrEqual", characters, ord("9")))
    is_digit = add("And", is_integer_part, is_any_digit)
    is_nonzero, is_units_digit = add("Not", is_character("0")), add("Equal", count_flags(is_digit, reverse=True), 1)
    is_significant = add("And", is_digit, add("Or", has_started(add("And", is_digit, is_nonzero)), is_units_digit))
    is_numeric = add("Unsqueeze", match_pattern(_NUMERIC_CODE_PATTERN), [2])
    codes = add("Where", is_numeric, mask_characters(add("Or", is_significant, is_character("-"))), keys)
    remaining_digit_counts = count_flags(is_any_digit, reverse=True)
    for zero_count, fraction in enumerate(("", "[.,]0", "[.,]00")):
        is_grouped = add("Unsqueeze", match_pattern(_GROUPED_CODE_PATTERN.replace("FRACTION", fraction)), [2])
        digits = mask_characters(add("And", is_any_digit, add("Greater", remaining_digit_counts, zero_count)))
        codes = add("Where", is_grouped, digits, codes)
    identifiers = mask_characters(add("And", is_trimmed, has_started(add("And", is_visible, is_nonzero))))
    checksums = _add_crc32(builder, add("Concat", keys, add("Where", is_id[:, None], identifiers, codes), axis=1))

    is_missing = match_pattern(_MISSING_PATTERN)
    is_supported = add("GreaterOrEqual", add("ReduceMin", characters, [2], keepdims=0), 0)
    is_supported = add("And", is_supported, add("Not", match_pattern(_FORMULA_PATTERN)))
    is_plain_id = add("And", match_pattern(_IDENTIFIER_PATTERN), add("Not", is_missing))
    is_valid = add("And", is_supported, add("Or", ~is_id, is_plain_id))
    return {
        column: TextDigest(
            add("Gather", checksums, [index], axis=1),
            add("Gather", checksums, [len(columns) + index], axis=1),
            add("Gather", is_missing, [index], axis=1),
            add("Gather", is_valid, [index], axis=1),
        )
        for index, column in enumerate(columns)
    }


def add_text_hash(builder: GraphBuilder, checksums: Tensor) -> Tensor:
    """Compute `hash_text` from the CRC-32 `checksums`. The signed multiplier keeps the product within int64."""
    add = builder.add_node
    return add("Div", add("BitwiseAnd", add("Mul", checksums, 0x9E3779B1 - 2**32), _CRC_MASK), 16)


def add_lookup(builder: GraphBuilder, checksums: Tensor, results: Mapping[str, float], default: Operand) -> Operand:
    """Map `checksums` to the `results` of the texts that have them, or else to the doubles `default`."""
    if not results:
        return default
    add, by_checksum = builder.add_node, {zlib.crc32(text.encode()): result for text, result in results.items()}
    positions = list(range(len(by_checksum)))
    indices = add("LabelEncoder", checksums, domain="ai.onnx.ml", keys_int64s=[*by_checksum], values_int64s=positions)
    return add(
        "Where", add("Less", indices, 0), default, add("Gather", np.array([*by_checksum.values()], float), indices)
    )


def _build_character_table() -> dict[str, int]:
    """Map each supported character to the UTF-8 bytes of its lowercase form, as a little-endian integer."""
    characters = [chr(point) for point in range(1 << 16) if unicodedata.category(chr(point)) not in ("Cc", "Cs", "Co")]
    lowercase = pc.utf8_lower(pa.array(characters)).to_pylist()
    table = {
        character: int.from_bytes(lower.encode(), "little")
        for character, lower in zip(characters, lowercase, strict=True)
        if unicodedata.category(character) != "Cn"
        and unicodedata.normalize("NFKC", lower).lower() == lower
        and not (character.isspace() or _DECOMPOSED_PARTS.match(character))
    }
    return table | {character: ord(character) for character in " \t\n\f\r"}


def _add_crc32(builder: GraphBuilder, characters: Tensor) -> Tensor:
    """Compute the CRC-32 along axis 2 of `characters`, which hold up to three bytes each. A byte of 0 is skipped."""
    step = GraphBuilder(f"{builder.create_name()}/")
    add = step.add_node
    state, remaining = (step.add_input(step.create_name(), np.int64, None) for _ in range(2))
    for _ in range(3):
        entries = add("Gather", _CRC_TABLE, add("BitwiseAnd", add("BitwiseXor", state, remaining), 255))
        state = add("Where", add("Greater", remaining, 0), add("BitwiseXor", entries, add("Div", state, 256)), state)
        remaining = add("Div", remaining, 256)
    body = step.build_graph("crc32", describe_tensor(step.create_name(), np.int64, None), state)
    initial = builder.add_node("Expand", _CRC_MASK, builder.add_node("Shape", characters, end=2))
    final = builder.add_node("Scan", initial, characters, body=body, num_scan_inputs=1, scan_input_axes=[2])
    return builder.add_node("BitwiseXor", final, _CRC_MASK)
