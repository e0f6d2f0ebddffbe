"""What the `tasks` commands found, in sentences that claim no more than the intervals allow."""

from collections.abc import Sequence

from keeptune.errors import listed
from keeptune.jobs.tasks.records import SequencesResult, Standing, TaskRecord, TasksResult
from keeptune.reporting.formats import ROUNDING, count, points, those_that_apply
from keeptune.runs.records import Estimate

_MOST_LABELS = 12


def bounds(spread: Estimate) -> tuple[float, float] | None:
    """A method that ignores the order repeats one run in every order. That is not certainty."""
    ends = spread.interval
    return ends if ends and ends[1] - ends[0] > ROUNDING else None


def family(method: str) -> str:
    return method.partition("@")[0]


def is_upper_bound(standing: Standing) -> bool:
    return family(standing.method) == "joint"


def ranked(result: SequencesResult) -> list[Standing]:
    """By final macro-F1, with joint training last."""
    return sorted(result.standings, key=lambda one: (is_upper_bound(one), -one.macro_f1.final.value))


def scored_rows(result: SequencesResult) -> str:
    return "validation rows" if result.settings.get("dev") else "test rows"


def headline(result: SequencesResult) -> str:
    best = ranked(result)[0]
    score = f"{_final(best)}{' on validation rows' * bool(result.settings.get('dev'))}"
    if is_upper_bound(best):
        return f"{best.method}, an upper bound, has a macro-F1 of {score}. No method learned tasks in turn."
    if not (rivals := _contenders(result)[1:]):
        return f"{best.method} ends with a macro-F1 of {score}."
    if tied := [one for one in rivals if _final(one) == _final(best)]:
        return f"No clear winner: {_names([best, *tied])} share the highest final macro-F1, {score}."
    if _doubts(result):
        return f"No clear winner: {best.method} has the highest final macro-F1, {score}."
    return f"{best.method} has clearly the highest final macro-F1, {score}."


def support(result: SequencesResult) -> list[str]:
    """The figures behind the headline, and why a lead is not clear."""
    contenders, found = _contenders(result), []
    for best in contenders[:1]:
        learned, forgetting = best.macro_f1.learned, best.macro_f1.forgetting
        if learned and forgetting:
            found.append(
                f"{best.method} learned its tasks to {points(learned.value)} on average, "
                f"with forgetting of {points(forgetting.value)} points."
            )
    found += [f"Next is {one.method}, at {_final(one)}." for one in contenders[1:2]]
    found += _doubts(result)
    if contenders:
        sharpest = max(contenders, key=lambda one: one.accuracy.final.value)
        if sharpest.accuracy.final.value > contenders[0].accuracy.final.value + ROUNDING:
            accuracy = points(sharpest.accuracy.final.value)
            found.append(f"By accuracy, {sharpest.method} is highest, at {accuracy}.")
        found += [
            f"{one.method}, at {_final(one)}, learns all tasks at once: the usual upper bound, not a rival."
            for one in filter(is_upper_bound, ranked(result))
        ]
    return found


def caveats(result: SequencesResult) -> list[str]:
    families = {family(one.method) for one in result.standings}
    alone = {run.encoder for run in result.runs if family(run.method) == "separate"}
    lacking = sorted(
        {run.encoder for run in result.runs if family(run.method) not in ("joint", "lamol")} - alone
    )
    flags = " ".join(f"--method separate{'' if mode == 'adapter' else f'@{mode}'}" for mode in lacking)
    several = len(result.sizes) > 1
    optional = {
        "These are validation rows, for choosing settings. Leave out --dev for scores to report.": (
            result.settings.get("dev")
        ),
        "With one task, forgetting and transfer are undefined.": not several,
        f"Forward transfer needs the method separate on the same encoder. Add {flags}.": several and lacking,
        "The methods did not all run on the same orders and seeds.": (
            len({one.runs for one in result.standings}) > 1
        ),
        "All runs have one seed, so the intervals cover the order of the tasks only.": (
            len({run.seed for run in result.runs}) == 1 and any(one.runs > 1 for one in result.standings)
        ),
        "lamol trains a language model of its own, and not this encoder.": "lamol" in families,
    }
    return those_that_apply(optional)


def sizes(result: SequencesResult) -> str:
    def span(numbers: Sequence[int]) -> str:
        return f"{min(numbers):,}" + f" to {max(numbers):,}" * (min(numbers) < max(numbers))

    train, scored = zip(*result.sizes.values(), strict=True)
    return (
        f"{count(len(train), 'task')}{', each' * (len(train) > 1)} trained on {span(train)} rows "
        f"and scored on {span(scored)} {scored_rows(result)}."
    )


def _doubts(result: SequencesResult) -> list[str]:
    contenders = _contenders(result)
    if len(contenders) < 2:
        return []
    once = [one for one in contenders if one.runs == 1]
    if once == contenders:
        return ["Each method ran once, so the lead may be chance. --orders and --seeds give intervals."]
    ends = {one.method: bounds(one.macro_f1.final) for one in contenders}
    found = []
    if lead := ends[contenders[0].method]:
        close = [one for one in contenders[1:] if (own := ends[one.method]) and own[1] >= lead[0]]
        if close:
            found.append(f"The interval of {contenders[0].method} overlaps that of {_names(close)}.")
    if once:
        found.append(f"{_names(once)} ran once, which gives no interval.")
    if alike := [one for one in contenders if one.runs > 1 and not ends[one.method]]:
        found.append(f"{_names(alike)} scored the same in every run, which says no more than one run.")
    return found


def _contenders(result: SequencesResult) -> list[Standing]:
    return [one for one in ranked(result) if not is_upper_bound(one)]


def _final(standing: Standing) -> str:
    return points(standing.macro_f1.final.value)


def _names(standings: Sequence[Standing]) -> str:
    return listed([one.method for one in standings])


def added(result: TasksResult) -> str:
    task = result.tasks[-1]
    if not (score := task.score):
        return f"Added {task.name}. It has no held-out score."
    return (
        f"Added {task.name}: accuracy {points(score.accuracy)} and macro-F1 {points(score.macro_f1)} "
        f"on {count(score.rows, 'held-out row')}."
    )


def labels(task: TaskRecord) -> str:
    return listed(task.labels, _MOST_LABELS)


def trained_on(task: TaskRecord, text: bool = True) -> str:
    names = f": {labels(task)}" if text else ""
    rows = count(task.rows, "text pair" if task.pairs else "row")
    return f"It was trained on {rows}, with {count(len(task.labels), 'label')}{names}."


def _averaged(result: TasksResult) -> list[str]:
    """The old tasks whose gate to a later one can be open both ways."""
    if result.settings.get("routing") != "measured":
        return []
    return [
        old.name
        for old in result.tasks
        if any(new.draws_on.get(old.name) and new.labels == old.labels for new in result.tasks)
    ]


def keeps_old_tasks(result: TasksResult) -> bool:
    """Masks alone do not protect a router, the layer norms, or what one task borrows from another."""
    design = result.design
    masked = design.masks and design.routing == "none" and not design.norms and not design.attends
    return (design.separate or design.strict or masked) and not _averaged(result)


def old_tasks(result: TasksResult) -> str:
    if len(result.tasks) == 1:
        return ""
    since = "Each score is from when its task was added."
    if keeps_old_tasks(result):
        return f"{since} Old tasks cannot have changed since: {result.method} changed nothing that they use."
    cause = f"Old tasks can have changed since, because {result.method} trains weights that they use."
    if averaged := _averaged(result):
        cause = f"{listed(averaged)} can have changed since, by averaging with like tasks that came later."
    return f"{since} {cause} That was not measured, as their rows are not kept."


def free(task: TaskRecord) -> str:
    """With a decimal, so that a few free units do not read as none."""
    return "n/a" if task.free is None else f"{task.free:.1%}"


def capacity(result: TasksResult) -> str:
    """Empty for a method whose tasks claim no units."""
    if result.tasks[-1].free is None:
        return ""
    grown = [task.name for task in result.tasks if task.grew]
    growth = f"They grew to make room for {listed(grown)}." if grown else "They have not had to grow."
    return (
        f"{free(result.tasks[-1])} of the plug-ins' hidden units are free, "
        f"of {result.design.width:,} in each. {growth}"
    )


def sources(result: TasksResult) -> str:
    """The earlier tasks that the latest draws on most."""
    task = result.tasks[-1]
    if not (result.reliance and task.draws_on):
        return ""
    ordered = sorted(task.draws_on.items(), key=lambda pair: -pair[1])
    used = [f"{name} ({share:.2f})" for name, share in ordered if round(share, 2)]
    return f"{listed(used) if used else 'No earlier task'}. {result.reliance}"
