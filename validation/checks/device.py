"""The check that ties the GPU's own loop to the loop on the host, which the other checks observe."""

from dpxfin.validation.checks.result import Check, judge_check


def check_device_answers() -> Check:
    """Run the known-answer tests of the CUDA device again, and report each of them."""
    from dpxfin.models.sgd.gpu.runtime import get_runtime
    from dpxfin.models.sgd.gpu.self_test import run_self_tests

    results = dict(run_self_tests(get_runtime()))
    return Check(
        "samplers.device",
        "The GPU's generator, samplers, sums and replayed steps",
        judge_check(failed=not all(results.values())),
        "; ".join(f"{name}: {'equal' if has_passed else 'DIFFERENT'}" for name, has_passed in results.items()) + ".",
        "Known-answer tests under a public key. Gradient sums may differ from the float64 reference by their rounding; "
        "all else must agree in every bit. Checks that record a bank's noise run its steps from the host, with the "
        "same kernels and samplers, so their results carry over to the replayed steps.",
        ("MEC-15", "MEC-16", "TRN-18"),
        {"tests": len(results), "failures": sum(not has_passed for has_passed in results.values())},
    )
