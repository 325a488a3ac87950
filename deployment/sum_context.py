"""What the banks of one secure sum must agree on. A bank that derives another context is excluded from the sum."""

import json
from collections.abc import Mapping
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.deployment.protocol import ChargedRequest, Envelope, encode_request
from dpxfin.federation.messages import format_sum_id
from dpxfin.federation.plan import Plan
from dpxfin.mechanisms.masking import SumContext
from dpxfin.spec import implements


@implements("DEP-7")
def create_sum_context(
    config: ConsortiumConfig, plan: Plan, signing_keys: Mapping[str, str], run_id: str, request: ChargedRequest
) -> SumContext:
    """Derive the context of one sum.

    Args:
        config: A party's own copy of the configuration. It sets the threshold.
        plan: That party's plan.
        signing_keys: Each bank's public signing key, in hexadecimal.
        run_id: The run id.
        request: The request. With shared noise it must be the same for every bank, since it sets a share's size.

    Returns:
        The context, which every signature and key of the sum covers.
    """
    fields = [config.digest, run_id, format_sum_id(request)]
    if plan.settings.shares_noise:
        # Two machines' accountants may differ in the last digits, which the margin of a share covers.
        noises = plan.min_noise_multiplier, plan.count_noise, plan.histogram_noise, plan.calibration_noise_multiplier
        fields += [f"{noise:.6g}" for noise in noises]
        fields.append(sha256(encode_request(Envelope(run=run_id), request)).hexdigest())
    keys = {name: Ed25519PublicKey.from_public_bytes(bytes.fromhex(signing_keys[name])) for name in config.banks}
    return SumContext(json.dumps(fields), keys, config.threshold)
