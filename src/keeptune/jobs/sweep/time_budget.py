"""What fits in the time that a sweep is allowed."""

from statistics import fmean

from keeptune.jobs.sweep.records import BASELINE, Arm, Pilot, SweepResult

FEWEST_STEPS = 10
# Until a method has run, an arm of it is taken to cost this many plain ones.
_UNKNOWN_COST = 2
_FEW_METHODS = 4


def useful_rounds(methods: int) -> int:
    """Two tries show which way a method's setting should move. A short list can afford a third."""
    return 3 if methods <= _FEW_METHODS else 2


def steps_that_fit(pilot: Pilot, allowance: float, methods: int, most: int) -> int:
    """`methods` counts plain too, and `most` is what `tune` would choose."""
    plain_arms = useful_rounds(methods) * (1 + _UNKNOWN_COST * (methods - 1))
    for_steps = (allowance - pilot.seconds) / plain_arms - pilot.fixed_seconds
    return min(most, max(FEWEST_STEPS, int(for_steps / max(pilot.step_seconds, 1e-6))))


def expected_seconds(arm: Arm, sweep: SweepResult) -> float:
    """What the arm still needs, going by the finished arms of its method, or else by plain training."""

    def measured(method: str) -> list[float]:
        return [other.seconds for other in sweep.with_status("done") if other.method == method]

    if own := measured(arm.method):
        whole = fmean(own)
    else:
        training = sweep.shared.steps * sweep.pilot.step_seconds
        plain = fmean(measured(BASELINE) or [sweep.pilot.fixed_seconds + training])
        whole = plain * (1 if arm.method == BASELINE else _UNKNOWN_COST)
    return max(0.0, whole - arm.seconds)


def fits(arm: Arm, sweep: SweepResult) -> bool:
    """The first arm always does: a sweep with no result would have spent its pilot on nothing."""
    return arm.name == sweep.arms[0].name or sweep.seconds + expected_seconds(arm, sweep) <= sweep.allowance


def time_for_all(sweep: SweepResult) -> float:
    return sweep.seconds + sum(expected_seconds(arm, sweep) for arm in sweep.with_status("not run"))
