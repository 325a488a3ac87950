"""Which formulas and which checks apply to a release. Both follow from its recorded settings."""

from dataclasses import dataclass
from typing import Self

from dpxfin.models.detector import Detector
from dpxfin.releases.statement import PrivacyStatement
from dpxfin.spec import load_formulas


@dataclass(frozen=True)
class RunScope:
    """The properties of a run that decide which code it used.

    Attributes:
        model: "mlp", "logistic", "trees" or "module".
        unit: The privacy unit.
        layout: The table's layout.
        method: The aggregator.
        noise_on: "gradients" or "update".
        optimizer: The local optimizer.
        has_noise: Whether noise was added.
        has_history: Whether the model has history features.
        has_shared_noise: Whether the banks added shares of one noise.
        is_deployed: Whether each bank ran on its own machine.
        is_warm_started: Whether training began from an earlier release.
    """

    model: str
    unit: str
    layout: str
    method: str
    noise_on: str
    optimizer: str
    has_noise: bool
    has_history: bool
    has_shared_noise: bool
    is_deployed: bool
    is_warm_started: bool

    @classmethod
    def from_release(cls, statement: PrivacyStatement, detector: Detector) -> Self:
        """Read the scope from a release's `statement` and `detector`."""
        settings, network = statement.settings, "mlp" if detector.hidden else "logistic"
        return cls(
            "trees" if detector.trees else "module" if detector.hidden is None else network,
            detector.schema.unit,
            detector.schema.layout,
            method=str(settings.get("method")),
            noise_on=str(settings.get("noise_on")),
            optimizer=str(settings.get("optimizer")),
            has_noise=any(bank.events for bank in statement.banks),
            has_history=detector.schema.history,
            has_shared_noise=statement.min_honest_banks > 1,
            is_deployed=statement.ledger.separate,
            is_warm_started=statement.lineage is not None,
        )

    def list_formulas(self) -> list[str]:
        """Return the ids of the formulas by which this version trains, accounts for and verifies such a CPU run."""
        is_network, is_robust = self.model != "trees", self.method == "dpxfin-robust"
        has_step_noise = self.has_noise and is_network and self.noise_on == "gradients"
        has_grouped_rows = self.unit != "transaction"
        formulas_by_condition = [
            (True, "MEC-1 TRN-1 TRN-2 TRN-10 TRN-12 TRN-14 ACC-18 ACC-19 ACC-20 ACC-21 ROB-10 ROB-11"),
            (True, "UNI-1 ROB-8 ROB-9 DPX-A1 SCL-2"),
            (has_grouped_rows, "UNI-5"),
            (self.unit == "customer", "UNI-6"),
            (not self.is_deployed, "TRN-3 SCL-1"),
            (self.has_noise, "MEC-4 MEC-5 MEC-6 MEC-10 TRN-9 ACC-1 ACC-2 ACC-3 ACC-4 ACC-5 ACC-7 ACC-8 ACC-9"),
            (self.has_noise, "MEC-7 MEC-9 ACC-6 ACC-10 ACC-11 ACC-12 ACC-13 ACC-14 ACC-15 ACC-30"),
            (is_network, "MEC-3 MEC-11 TRN-4 TRN-7 TRN-13 TRN-15 TRN-17 UNI-4 DPX-10 RPR-4"),
            (is_network and self.has_noise, "TRN-16"),
            (self.model in ("mlp", "logistic"), "TRN-5"),
            (is_network and self.optimizer == "adam", "TRN-8"),
            (has_step_noise, "MEC-12 MEC-13 MEC-14"),
            (self.has_noise and not has_step_noise, "MEC-2"),
            (self.has_noise and self.noise_on == "update", "TRN-11"),
            (not is_network, f"{_list_page('TRE')} ROB-12"),
            (has_grouped_rows, "UNI-3" if is_network else "UNI-8"),
            (self.has_history, "UNI-7" if self.unit == "customer" else "UNI-2"),
            (self.unit == "customer" and self.layout == "amlworld", "UNI-9"),
            (is_robust and not self.has_shared_noise, "ROB-1 ROB-2 ROB-3 ROB-4 ROB-5 ROB-6 ROB-7"),
            (self.method == "dpxfin", "DPX-3 DPX-5 DPX-6 DPX-7 DPX-8 DPX-9 DPX-15"),
            (self.has_shared_noise, _list_page("DDP")),
            (self.is_deployed, _list_page("DEP")),
            (self.is_warm_started, _list_page("WRM")),
        ]
        selected = {name for applies, names in formulas_by_condition if applies for name in names.split()}
        return [name for name in load_formulas() if name in selected]

    def list_probes(self) -> set[str]:
        """Return the names of the probes of `dpxfin validate` that test the code which such a run uses."""
        names = {"samplers", "audits.mechanisms", "conduct.secret_key", "ledger.lifetime_limit", "ledger.rollback"}
        replay = f"replay.{self.unit}s"
        if self.model == "trees":
            game_unit = "transaction" if self.unit == "transaction" else "customer"
            names |= {f"audits.trees.{game_unit}", f"releases.trees.{self.unit}", "conduct.trees.refusals"}
            names.add("replay.trees" if self.unit == "transaction" else f"{replay}.trees")
        else:
            network = "mlp" if self.model == "module" else self.model
            names |= {"samplers.dpsgd", "audits.low_order_bits", "conduct.sampling", "conduct.refusals"}
            names.add(
                "releases.module" if self.model == "module" else f"releases.{network}.{self.unit}.{self.noise_on}"
            )
            names.add(f"lockstep.{network}.float32")
            if self.unit == "transaction":
                names |= {f"audits.training_step.{network}", f"replay.{self.layout}.{self.noise_on}"}
            else:
                names |= {f"audits.{self.unit}s", replay}
        optional_names = {
            "server.robust": self.method == "dpxfin-robust",
            "server.reputation": self.method == "dpxfin",
            "ledger.policy_limit": self.is_deployed,
            "conduct.secure_sum": self.has_shared_noise,
            f"conduct.shares.{'trees' if self.model == 'trees' else 'mlp'}": self.has_shared_noise,
            "audits.shared_noise.all_but_h": self.has_shared_noise,
            "audits.shared_noise.all_others": self.has_shared_noise,
        }
        return names | {name for name, applies in optional_names.items() if applies}


def _list_page(prefix: str) -> str:
    return " ".join(name for name in load_formulas() if name.startswith(f"{prefix}-"))
