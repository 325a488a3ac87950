"""Accounts as privacy units: their hashes, a canonical order for their rows, and summaries of bounded sensitivity."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Vector

type Hashes = NDArray[np.uint64]

ACCOUNT_BIN_SIZES = 4.0 ** np.arange(7)  # the nominal row count of each size bin of accounts without positives


def encode_names(parts: Sequence[pa.Array]) -> tuple[NDArray[np.int64], pa.Array]:
    """Dictionary-encode a column of names.

    Args:
        parts: The column's chunks, in order.

    Returns:
        Each row's index into the distinct names, and the distinct names in order of first occurrence.
    """
    if len(parts) == 1:  # quicker for a few rows
        encoded = parts[0].dictionary_encode()
        return np.asarray(encoded.indices, np.int64), encoded.dictionary
    chunks = pa.chunked_array(parts).cast(pa.large_string()).dictionary_encode().chunks
    return np.concatenate([np.asarray(chunk.indices) for chunk in chunks]).astype(np.int64), chunks[-1].dictionary


def hash_names(names: pa.Array) -> Hashes:
    """Hash account names, so that an account's identifier does not depend on any other account.

    Args:
        names: A string array without nulls.

    Returns:
        The 64-bit BLAKE2b hash of each name.
    """
    digests = (blake2b(name, digest_size=8).digest() for name in names.cast(pa.large_binary()).to_pylist())
    return np.frombuffer(b"".join(digests), dtype="<u8")


def mix_bits(words: Hashes) -> Hashes:
    """Apply SplitMix64's finalizer, a non-cryptographic bijection, to each of the 64-bit `words`."""
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> 31)


def sample_account_uniforms(account_hashes: Hashes, rng: np.random.Generator) -> Vector:
    """Sample one uniform value per account, as a function of only its hash and one random key.

    Args:
        account_hashes: Each row's account hash, shape [row_count].
        rng: The source of the key.

    Returns:
        Values in [0, 1), shape [row_count]. Rows of the same account have the same value.
    """
    return np.asarray((mix_bits(account_hashes ^ rng.integers(2**64, dtype=np.uint64)) >> 11) / 2.0**53)


def hash_rows(values: NDArray[np.float32]) -> Hashes:
    """Compute a non-cryptographic hash of each row's bit pattern.

    Args:
        values: Raw features, shape [row_count, input_count].

    Returns:
        64-bit hashes, shape [row_count].
    """
    weights = mix_bits(np.arange(1, values.shape[1] + 1, dtype=np.uint64)) | 1
    return mix_bits(np.einsum("ij,j->i", values.view(np.uint32), weights))


def compute_canonical_order(account_hashes: Hashes, labels: NDArray[np.bool_], values: NDArray[np.float32]) -> Indices:
    """Sort rows by account hash, then label, then row hash. Only ties in all three keep the file's order.

    Args:
        account_hashes: Each row's account hash, shape [row_count].
        labels: Each row's label, shape [row_count].
        values: Raw features, shape [row_count, input_count].

    Returns:
        The permutation that sorts the rows. Each account's negatives precede its positives.
    """
    ranks = np.unique(account_hashes, return_inverse=True)[1].astype(np.uint64)
    return np.argsort((ranks << 1 | labels) << 35 | hash_rows(values) >> 29, kind="stable")


@dataclass(frozen=True)
class AccountIndex:
    """The row range of each account in a table that is in canonical order. All arrays have shape [account_count].

    Attributes:
        hashes: The account hashes, in ascending order.
        starts: The index of each account's first row.
        negative_counts: Each account's number of negative rows, which come first.
        positive_counts: Each account's number of positive rows.
    """

    hashes: Hashes
    starts: Indices
    negative_counts: NDArray[np.intp]
    positive_counts: NDArray[np.intp]

    @classmethod
    def from_sorted_rows(cls, account_hashes: Hashes, labels: NDArray[np.bool_]) -> Self:
        """Index rows that are in canonical order.

        Args:
            account_hashes: Each row's account hash, shape [row_count].
            labels: Each row's label, shape [row_count].

        Returns:
            The row range of each account.

        Raises:
            ValueError: The rows are not sorted by account hash and then by label.
        """
        previous, current = account_hashes[:-1], account_hashes[1:]
        is_unsorted = (current < previous) | ((current == previous) & labels[:-1] & ~labels[1:])
        if is_unsorted.any():
            raise ValueError(
                f"rows must be grouped by account in ascending hash order, negatives first, but row index "
                f"{is_unsorted.argmax() + 1} is out of order. Sort them with compute_canonical_order."
            )
        hashes, starts, row_counts = np.unique(account_hashes, return_index=True, return_counts=True)
        cumulative_positives = np.concatenate([[0], np.cumsum(labels)])
        positive_counts = cumulative_positives[starts + row_counts] - cumulative_positives[starts]
        return cls(hashes, starts, row_counts - positive_counts, positive_counts)

    @implements("UNI-5")
    def select_representative_rows(self) -> Indices:
        """Select the one row of each account that histogram queries count.

        Returns:
            Row indices, shape [account_count]. An account's hash and row count determine the offset in its range.
        """
        return np.asarray(
            self.starts + (self.hashes % (self.negative_counts + self.positive_counts).astype(np.uint64)).astype(int)
        )

    @implements("UNI-5")
    def count_accounts_by_bin(self) -> NDArray[np.int64]:
        """Count accounts in disjoint bins, so that one account changes one count by 1.

        Returns:
            The number of accounts without positives in each size bin, then the number of accounts with positives.
        """
        size_bins = np.searchsorted(2 * ACCOUNT_BIN_SIZES[:-1], self.negative_counts)
        return np.bincount(
            np.where(self.positive_counts > 0, len(ACCOUNT_BIN_SIZES), size_bins), minlength=len(ACCOUNT_BIN_SIZES) + 1
        )
