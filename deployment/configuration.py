"""The configuration that a consortium fixes before any row is read."""

import json
import math
from hashlib import sha256
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.partitions import MAX_BANKS
from dpxfin.datasets.schema import Schema
from dpxfin.federation.messages import CalibrationRequest, CountRequest, HistogramRequest, TrainRequest
from dpxfin.federation.settings import TrainingSettings
from dpxfin.spec import implements

MAX_PARAMETERS = 4_000_000
# Bank names become file names, so they must be valid on case-insensitive file systems too.
BankName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]
_MAX_FITTED_FEATURES_PER_INPUT = 64
_SIMULATION_ONLY_SETTINGS = ("banks", "partition", "split_date")


class ConsortiumConfig(BaseModel):
    """The content of consortium.json. A bank responds only to requests that match its own copy.

    Attributes:
        format: Version of the file format.
        host: Name or address of the coordinator.
        port: TCP port of the coordinator.
        banks: Names of the banks, in the order that per-bank results use.
        quorum: Minimum number of valid responses to each step. It must be a majority of `banks`.
        secure_aggregation: Whether round responses are summed securely, although each bank adds all of its noise.
        settings: Training settings, from which every party derives the plan.
        table: Schema of every bank's table.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    host: str = Field(pattern=r"^[A-Za-z0-9:][A-Za-z0-9.:-]{0,252}$")
    port: int = Field(ge=1, le=65535)
    banks: tuple[BankName, ...] = Field(min_length=1, max_length=MAX_BANKS)
    quorum: int = Field(ge=1)
    secure_aggregation: bool = False
    settings: TrainingSettings
    table: Schema

    @property
    def address(self) -> str:
        """The coordinator's `host:port`, with an IPv6 host in brackets."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def digest(self) -> str:
        """SHA-256 of the fields that affect a bank's responses: all but `host`, `port` and `quorum`."""
        fields = self.model_dump(mode="json", exclude={"host", "port", "quorum"})
        return sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    @property
    def max_feature_count(self) -> int:
        """The width of the widest encoding that histogram queries can produce. A bank rejects wider ones."""
        return sum(
            max(_MAX_FITTED_FEATURES_PER_INPUT, len(column.categories), len(column.knots) + 1)
            for column in list_inputs(self.table)
        )

    def count_parameters(self, feature_count: int) -> int:
        """Return the number of weights and biases of the configured network with `feature_count` inputs."""
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise((feature_count, *self.settings.layers, 1)))

    def count_participants(self) -> int:
        """Return the number of banks that are selected in each round."""
        return math.ceil(self.settings.participation * len(self.banks))

    @property
    def threshold(self) -> int:
        """The number of banks without which a secure sum reveals nothing."""
        return min(self.quorum, self.count_participants())

    @property
    def uses_secure_sums(self) -> bool:
        """Whether any response enters a secure sum."""
        return self.secure_aggregation or self.settings.shares_noise

    def is_masked(self, request: object) -> bool:
        """Return whether the response to `request` enters a secure sum. With shared noise, every charged one does."""
        if self.settings.shares_noise:
            return isinstance(request, TrainRequest | CountRequest | HistogramRequest | CalibrationRequest)
        return self.secure_aggregation and isinstance(request, TrainRequest)

    @model_validator(mode="after")
    def _validate_deployment(self) -> Self:
        settings, bank_count = self.settings, len(self.banks)
        if duplicates := sorted({name for name in self.banks if self.banks.count(name) > 1}):
            raise ValueError(f"banks must be unique, but {duplicates[0]!r} is repeated")
        if not bank_count // 2 < self.quorum <= bank_count:
            raise ValueError(
                f"quorum must be in [{bank_count // 2 + 1}, {bank_count}], got {self.quorum}: "
                f"a majority of the {bank_count} banks must endorse a release"
            )
        if not settings.guarantee:
            raise ValueError("banks reject a seed and training without noise. Remove seed, and use a private method.")
        if names := [name for name in _SIMULATION_ONLY_SETTINGS if getattr(settings, name) is not None]:
            raise ValueError(f"{names[0]} partitions one table in a simulation. Remove it: each bank has its own file.")
        if (parameter_count := self.count_parameters(self.max_feature_count)) > MAX_PARAMETERS:
            raise ValueError(
                f"hidden = {list(settings.hidden)} allows {parameter_count:,} parameters, above the deployment limit "
                f"of {MAX_PARAMETERS:,}. Use smaller layers."
            )
        return self

    @model_validator(mode="after")
    @implements("DDP-4")
    def _validate_threshold(self) -> Self:
        honest_count, bank_count = self.settings.min_honest_banks, len(self.banks)
        self.settings.require_enough_banks(bank_count)
        if self.settings.shares_noise and self.quorum < (
            min_quorum := max(honest_count, bank_count - honest_count + 1)
        ):
            raise ValueError(
                f"quorum must be at least {min_quorum} for min_honest_banks = {honest_count} of {bank_count} banks, "
                f"got {self.quorum}: a smaller one could reveal a sum with too little noise, or two different sums"
            )
        return self

    @model_validator(mode="after")
    def _validate_secure_aggregation(self) -> Self:
        settings = self.settings
        if not self.secure_aggregation or settings.shares_noise:
            return self
        if settings.method != "dp-fedavg":
            raise ValueError(
                f"secure aggregation reveals only the banks' sum, but method {settings.method} needs each bank's "
                "own update, to score its reputation or rank it. Use --method dp-fedavg."
            )
        if settings.model == "trees":
            raise ValueError(
                "secure aggregation averages updates, which trees do not have. Use --model mlp, or --min-honest-banks."
            )
        if (participant_count := self.count_participants()) < 3:
            raise ValueError(f"secure aggregation needs 3 banks in each round, got {participant_count}")
        return self
