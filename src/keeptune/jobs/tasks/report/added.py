"""What there is to say of a task model, once a task has been added."""

from keeptune.errors import listed
from keeptune.jobs.tasks.records import Design, TaskRecord, TasksResult
from keeptune.jobs.tasks.report.figures import points
from keeptune.reporting.formats import count

_MOST_LABELS = 12


def headline(result: TasksResult) -> str:
    task = result.tasks[-1]
    if not (score := task.score):
        return f"Added {task.name}. It has no held-out score."
    return (
        f"Added {task.name}: accuracy {points(score.accuracy)} and macro-F1 {points(score.macro_f1)} "
        f"on {count(score.rows, 'held-out row')}."
    )


def labels(task: TaskRecord) -> str:
    return listed(task.labels, _MOST_LABELS)


def lesson(task: TaskRecord, text: bool = True) -> str:
    names = f": {labels(task)}" if text else ""
    rows = count(task.rows, "text pair" if task.pairs else "row")
    return f"It was trained on {rows}, with {count(len(task.labels), 'label')}{names}."


def keeps_old_tasks(design: Design) -> bool:
    """Masks alone do not protect a router, the layer norms, or what one task borrows from another."""
    masked = design.masks and design.routing == "none" and not design.norms and not design.attends
    return design.separate or design.strict or masked


def old_tasks(result: TasksResult) -> str:
    if len(result.tasks) == 1:
        return ""
    since = "Each score is from when its task was added."
    if keeps_old_tasks(result.design):
        return f"{since} Old tasks cannot have changed since: {result.method} changes nothing that they use."
    return (
        f"{since} Old tasks can have changed since, because {result.method} trains weights that they use. "
        "That was not measured, as their rows are not kept."
    )


def free(task: TaskRecord) -> str:
    """With a decimal, so that a few free units do not read as none."""
    return "n/a" if task.free is None else f"{task.free:.1%}"


def capacity(result: TasksResult) -> str:
    """Nothing, under a method whose tasks claim no units."""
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
