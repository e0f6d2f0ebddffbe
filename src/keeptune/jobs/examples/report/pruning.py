"""What pruning did, in sentences that claim no more than the seeds allow."""

import math
from statistics import fmean

from keeptune.jobs.examples.records import PruneResult, Retraining
from keeptune.jobs.tasks.report.figures import ROUNDING
from keeptune.reporting.formats import count


def headline(result: PruneResult) -> str:
    return (
        f"Removed {result.removed:,} of {count(result.rows, 'row')} ({result.removed / result.rows:.1%}), "
        f"which leaves {result.rows - result.removed:,}."
    )


def removed(result: PruneResult) -> str:
    if not result.removed:
        return "Nothing. Without --remove only unforgettable rows go; give a share, such as --remove 30%."
    if not result.forgettable_removed:
        return "Only unforgettable rows."
    return f"{count(result.forgettable_removed, 'row')} among them had been forgotten or never learned."


def smallest_class(result: PruneResult) -> str:
    if not result.kept:
        return ""
    name = min(result.kept, key=result.kept.__getitem__)
    return f'The smallest class left is "{name}", with {count(result.kept[name], "row")}.'


def verdict(result: PruneResult) -> list[str]:
    sets = result.verification
    if "pruned" not in sets:
        return ["Not verified. --verify retrains on this set, on as many random rows, and on all."]
    if not result.removed:
        return ["The three sets are the same, so there is nothing to compare."]
    rivals = {"all rows": sets.get("all"), "random removal": sets.get("random")}
    found = [_against(sets["pruned"], one, name, result) for name, one in rivals.items() if one]
    if len(sets["pruned"].tests) == 1:
        found.append("One seed proves little: another may differ by as much. Try --seeds 3.")
    return found


def _against(pruned: Retraining, other: Retraining, name: str, result: PruneResult) -> str:
    if not all(map(math.isfinite, [*pruned.tests, *other.tests])):
        return f"Against {name}, there is no comparison: a run diverged."
    language = result.kind == "language"

    def amount(value: float) -> str:
        return f"{value:.3f} nats" if language else f"{100 * value:.2f} points"

    lead = (fmean(pruned.tests) - fmean(other.tests)) * (-1 if language else 1)
    level = amount(abs(lead)) == amount(0)
    change = "level" if level else f"{amount(abs(lead))} {'better' if lead > 0 else 'worse'}"
    finding = f"Against {name}, the pruned set is {change}"
    spread = max(max(one.tests) - min(one.tests) for one in (pruned, other))
    if len(pruned.tests) == 1:
        return f"{finding}."
    if spread < ROUNDING:
        return f"{finding}. Every seed scored the same, which says no more than one seed."
    if level or abs(lead) <= spread + ROUNDING:
        return f"{finding}: within the spread over seeds ({amount(spread)}), which proves little."
    return f"{finding}: more than the spread over seeds ({amount(spread)})."
