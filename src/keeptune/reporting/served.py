"""The part of a report that compares the tuned model with its copy on a server."""

from keeptune.reporting import formats
from keeptune.reporting.blocks import Content, Notice, Quote, Row, Said, Section, Table, on_page
from keeptune.runs.records import Accuracy, Served, Spillover, TaskScore


def served_notice(served: Served | None) -> Content:
    if not served:
        return None
    worse = "it does worse than the local model" if not served.passed else "it is not significantly worse"
    same = "" if served.same is None else f" {served.same:,} of {served.prompts:,} answers are the same."
    items = [f"{gap[0].upper()}{gap[1:]}." for gap in served.gaps]
    if served.cause:
        items.append(f"{'Differs' if served.passed else 'Likely cause'}: {served.cause}. {served.evidence}")
    text = f"{'Passed' if served.passed else 'Failed'}: as {served.model}, {worse}.{same}"
    return Notice("On the server", text, items, "good" if served.passed else "bad", "Served", "budget")


def served_section(served: Served | None) -> Content:
    if not served:
        return None

    def row(
        name: str, prompts: int, share: Accuracy | Spillover | TaskScore, rising_is_bad: bool = False
    ) -> Row:
        worse = share.significant and (share.after > share.before) == rising_is_bad
        return Row(
            [name, f"{prompts:,}", f"{share.before:.1%}", f"{share.after:.1%}"], "bad" if worse else "flat"
        )

    task, spillover, behaviour = served.task, served.spillover, served.behaviour
    rows = [row(f"task ({formats.METRICS[task.metric]})", task.items, task)] if task else []
    rows += [row("spill-over", spillover.items, spillover, rising_is_bad=True)] if spillover else []
    if behaviour:
        rows += [row(name, behaviour.prompts[name], share) for name, share in behaviour.passed.items()]
    examples = [
        Quote("Worse on the server", one.prompt, [Said("Local", one.before), Said("Served", one.after)])
        for one in served.examples
    ]
    table = Table(["On the server", "Prompts", "Local", "Served"], rows)
    shown = examples if not served.passed else on_page(examples)
    intro = "The tuned model's prompts, sent to the server's chat API and answered greedily."
    return Section("On the server", [table, shown], intro, "served")
