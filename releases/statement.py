"""privacy.json: the privacy statement of a release, as plain data."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from dpxfin.accounting import Event, PoissonGaussian, Reservation

# Format 1 adds the runs' ε, and its DP-SGD noise was floating point. Format 2 uses `compose_runs` and integer noise.
ReleaseFormat = Literal[1, 2]
RELEASE_FORMAT: ReleaseFormat = 2
_Identifier = Annotated[str, Field(pattern=r"^[\w.+!-]{1,100}$")]  # safe to print
MAX_EARLIER_RUNS = 120


class _StatementModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True, protected_namespaces=())


class BankStatement(_StatementModel):
    """This run's guarantee at one bank.

    Attributes:
        name: The bank's name.
        epsilon: The reserved ε, or None without noise.
        delta: The reserved δ.
        events: The worst case that the bank reserved.
        collusion_epsilon: The ε if every other bank colludes. It is absent if `min_honest_banks` is 1.
        collusion_events: The events that give `collusion_epsilon`, absent likewise.
    """

    name: str
    epsilon: float | None
    delta: float
    events: tuple[Event, ...]
    collusion_epsilon: float | None = Field(default=None, exclude_if=lambda epsilon: epsilon is None)
    collusion_events: tuple[Event, ...] = Field(default=(), exclude_if=lambda events: not events)

    @classmethod
    def from_reservation(cls, name: str, reservation: Reservation) -> Self:
        """State what the bank `name` recorded in `reservation`."""
        return cls(
            name=name,
            epsilon=reservation.epsilon,
            delta=reservation.delta,
            events=reservation.events,
            collusion_epsilon=reservation.collusion_epsilon,
            collusion_events=reservation.remove_assumption().events if reservation.min_honest_banks > 1 else (),
        )


class LedgerStatement(_StatementModel):
    """The total of all runs on the release's ledgers.

    Attributes:
        shared: Whether the ledgers outlive this run.
        runs: Number of runs.
        epsilon: Total ε, or None if a run has no guarantee.
        delta: Total δ.
        heads: The hash of each ledger's last line, by bank.
        separate: Whether each bank kept its own rows and ledger, as in a deployment.
        collusion_epsilon: Total ε if every other bank colludes. It is absent if no run assumes honest banks.
    """

    shared: bool
    runs: int
    epsilon: float | None
    delta: float
    heads: dict[str, str]
    separate: bool = False
    collusion_epsilon: float | None = Field(default=None, exclude_if=lambda epsilon: epsilon is None)


class GdpStatement(_StatementModel):
    """This run's guarantee at every bank, as Gaussian differential privacy.

    Attributes:
        mu: The bound on μ.
        delta_slack: At every ε, the run's δ exceeds that of μ-GDP by at most this.
    """

    mu: Annotated[float, Field(ge=0)]
    delta_slack: Annotated[float, Field(ge=0, lt=1)]


class CodeStatement(_StatementModel):
    """The code that assembled a release. In a deployment, that is the coordinator's.

    Attributes:
        version: The version of dpxfin.
        source_sha256: The digest of its installed source, by `compute_source_digest`.
        libraries: The versions of Python and of the libraries on which the guarantee depends.
    """

    version: _Identifier
    source_sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    libraries: Annotated[dict[_Identifier, _Identifier], Field(max_length=100)]


class FeatureStatement(_StatementModel):
    """The `name` of one input of the model, and the `columns` from which it is computed."""

    name: str
    columns: tuple[str, ...]


class ProvenanceStatement(_StatementModel):
    """What made a release.

    Attributes:
        code: The code.
        unit_columns: The columns that identify a unit. There are none if each row is a unit.
        features: The model's inputs, in order.
    """

    code: CodeStatement
    unit_columns: tuple[str, ...]
    features: tuple[FeatureStatement, ...]


class EarlierRun(_StatementModel):
    """A run that trained the initial model of a warm start, as its own release states it.

    Attributes:
        run: The run's id in its ledgers.
        model_sha256: The hash of its model.safetensors.
        guarantee: Whether its release has a guarantee.
        predates_integer_noise: Whether its DP-SGD noise was added in floating point.
        min_honest_banks: The number of honest banks that each ε assumes.
        banks: Each participating bank's guarantee.
    """

    run: str
    model_sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    guarantee: bool
    predates_integer_noise: bool
    min_honest_banks: int = Field(ge=1)
    banks: Annotated[tuple[BankStatement, ...], Field(min_length=1, max_length=1000)]


class LineageStatement(_StatementModel):
    """The earlier runs of a warm start, and the guarantee of a unit that is in their tables and in this run's.

    Attributes:
        runs: The earlier runs, oldest first.
        epsilon: The total ε of those runs and this one, or None if one of them has no guarantee.
        delta: Their total δ.
        collusion_epsilon: The total ε if every other bank colludes. It is absent if no run assumes honest banks.
    """

    runs: Annotated[tuple[EarlierRun, ...], Field(min_length=1, max_length=MAX_EARLIER_RUNS)]
    epsilon: float | None
    delta: float
    collusion_epsilon: float | None = Field(default=None, exclude_if=lambda epsilon: epsilon is None)

    @property
    def has_guarantee(self) -> bool:
        """Whether every earlier run has a guarantee."""
        return all(run.guarantee for run in self.runs)


class PrivacyStatement(_StatementModel):
    """The privacy statement of a release.

    Attributes:
        format: The release format.
        guarantee: Whether every bank added noise from secret randomness, in the earlier runs of `lineage` too.
        unit: The privacy unit.
        public: The facts that the guarantee treats as public.
        banks: Each participating bank's guarantee.
        run: The run's id in the ledgers.
        model_sha256: The hash of model.safetensors.
        ledger: The total of all runs on the ledgers.
        gdp: The guarantee as μ-GDP. It is absent without a guarantee or a finite bound, and in format 1.
        provenance: The code and the columns behind the release. It is absent in format 1.
        settings: The training settings.
        unit_columns: A sentence that names the unit by its columns. It is absent if the unit is one row, and in
            releases that predate it.
        min_honest_banks: The number of honest banks that each ε assumes. It is absent if it is 1.
        lineage: The earlier runs of a warm start. It is absent after a cold start.
    """

    format: ReleaseFormat
    guarantee: bool
    unit: str
    public: tuple[str, ...]
    banks: Annotated[tuple[BankStatement, ...], Field(min_length=1, max_length=1000)]
    run: str
    model_sha256: str
    ledger: LedgerStatement
    gdp: GdpStatement | None = Field(default=None, exclude_if=lambda gdp: gdp is None)
    provenance: ProvenanceStatement | None = Field(default=None, exclude_if=lambda provenance: provenance is None)
    settings: dict[str, JsonValue]
    unit_columns: str = Field(default="", exclude_if=lambda text: not text)
    min_honest_banks: int = Field(default=1, ge=1, exclude_if=lambda count: count == 1)
    lineage: LineageStatement | None = Field(default=None, exclude_if=lambda lineage: lineage is None)

    @property
    def has_protected_lineage(self) -> bool:
        """Whether the run had a cold start, or every earlier run has a guarantee."""
        return self.lineage is None or self.lineage.has_guarantee

    @property
    def predates_integer_noise(self) -> bool:
        """Whether the guarantee relies on DP-SGD noise that was added in floating point."""
        uses_dpsgd = any(isinstance(event, PoissonGaussian) for bank in self.banks for event in bank.events)
        return self.format == 1 and self.guarantee and uses_dpsgd
