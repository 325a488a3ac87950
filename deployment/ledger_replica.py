"""The coordinator's replica of one bank's ledger, which grows only by lines that the bank has signed."""

from dpxfin.accounting import LedgerError, LedgerState, parse_ledger
from dpxfin.accounting.entries import MAX_LEDGER_BYTES
from dpxfin.deployment.protocol import ErrorCode, ProtocolError, Receipt
from dpxfin.releases.signing import BankSignatures, Subject, is_signed


class LedgerReplica:
    """A verified prefix of a bank's ledger. It always covers every response that the run has used.

    Args:
        bank_name: Name of the bank.
        public_key: The bank's public signing key.
        run_id: The run whose charges are checked.

    Attributes:
        text: The ledger lines received so far.
    """

    def __init__(self, bank_name: str, public_key: str, run_id: str) -> None:
        self._bank_name, self._public_key, self._run_id = bank_name, public_key, run_id
        self.text, self._state = "", LedgerState()
        self._head_signature = ""
        self._update_signatures: dict[str, str] = {}

    @property
    def head(self) -> str:
        """The hash of the last line."""
        return self._state.head

    @property
    def signatures(self) -> BankSignatures:
        """The bank's signatures on `head` and on each accepted response."""
        return BankSignatures(key=self._public_key, head=self._head_signature, updates=self._update_signatures)

    def verify_signature(self, signature: str, subject: Subject, *facts: str) -> None:
        """Raise `ProtocolError` unless `signature` is the bank's signature on `subject` and `facts`."""
        if not is_signed(self._public_key, signature, subject, self._bank_name, *facts):
            raise ProtocolError(ErrorCode.BAD_SIGNATURE)

    def apply_receipt(self, receipt: Receipt, step: str | None = None, digest: str | None = None) -> None:
        """Append the receipt's ledger lines.

        Args:
            receipt: The receipt of a response.
            step: A step that the extended ledger must charge, if any.
            digest: The digest that the charge must record. None if a secure sum hides the response.

        Raises:
            ProtocolError: A line, the charge or a signature is invalid. The replica is unchanged.
        """
        try:
            self._apply_lines(receipt.ledger)
            charged_digest = None if step is None else self._get_charged_digest(step, digest)
            self.verify_signature(receipt.head_signature, "head", self.head)
            if step is not None and charged_digest is not None:
                self.verify_signature(receipt.signature, "update", self._run_id, step, charged_digest)
        except ProtocolError:
            self._state = parse_ledger(self.text, source=self._bank_name) if self.text else LedgerState()
            raise
        self.text, self._head_signature = self.text + receipt.ledger, receipt.head_signature
        if step is not None:
            self._update_signatures[step] = receipt.signature

    def _apply_lines(self, lines: str) -> None:
        if len(self.text) + len(lines) > MAX_LEDGER_BYTES:
            raise ProtocolError(ErrorCode.BAD_LEDGER)
        try:
            if lines:
                parse_ledger(lines, source=self._bank_name, onto=self._state)
        except LedgerError:
            raise ProtocolError(ErrorCode.BAD_LEDGER) from None
        if self._state.bank != self._bank_name:
            raise ProtocolError(ErrorCode.BAD_LEDGER)

    def _get_charged_digest(self, step: str, expected_digest: str | None) -> str:
        charge = self._state.charges.get(self._run_id, {}).get(step)
        if charge is None or expected_digest not in (None, charge.digest):
            raise ProtocolError(ErrorCode.BAD_LEDGER)
        return charge.digest
