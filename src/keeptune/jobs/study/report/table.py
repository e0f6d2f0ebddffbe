"""A study's scores for a spreadsheet."""

import csv
import io
import json
from collections.abc import Iterator

from keeptune.jobs.study.arms import arms, tokens_seen
from keeptune.jobs.study.records import ArmRun, StudyResult
from keeptune.jobs.sweep.report import inert

_COLUMNS = [
    *("arm", "mix", "method", "seed", "stage", "stage_name", "probe"),
    *("loss", "validation_loss", "accuracy", "tokens", "role", "steps", "stage_tokens", "seen_tokens"),
]


def results_csv(result: StudyResult) -> str:
    """A row for each run, stage and probe.

    `tokens` were scored, `stage_tokens` were trained on in the stage, and `seen_tokens` are those of the
    probe's own data set trained on so far. A variable named like one of these columns gets `values.` before.
    """
    variables = list(dict.fromkeys(name for run in result.runs for name in run.values if name != "mix"))
    headings = list(_COLUMNS)
    for variable in variables:
        heading = variable
        while heading in headings or (heading != variable and heading in variables):
            heading = f"values.{heading}"
        headings.append(heading)

    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(inert, headings))
    for arm in arms(result):
        for run in arm.runs:
            first = [arm.name, run.values.get("mix"), run.method, run.seed]
            last = [run.values.get(variable) for variable in variables]
            writer.writerows(map(_cell, [*first, *scores, *last]) for scores in _scores(run, result))
    return buffer.getvalue()


def _scores(run: ArmRun, result: StudyResult) -> Iterator[list[object]]:
    roles = {run.later: "later", run.retained: "retained"}
    for index, stage in enumerate(run.stages):
        for probe, standing in stage.probes.items():
            yield [
                *(stage.number, stage.name, probe),
                *(standing.loss, standing.validation_loss, standing.accuracy, standing.tokens),
                *(roles.get(probe), stage.steps, sum(stage.tokens.values())),
                tokens_seen(run, probe, index, result.data),
            ]


def _cell(value: object) -> object:
    if isinstance(value, dict | list | tuple):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return inert(value) if isinstance(value, str) else value
