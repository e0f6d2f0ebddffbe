"""`keeptune facts teach`: a run of `tune`, with exercises made from the documents and a quiz on them."""

import gc
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keeptune import processes, progress
from keeptune.errors import InputError, listed
from keeptune.inputs.encode import Encoder
from keeptune.inputs.forms.detect import ColumnRequest
from keeptune.inputs.passages import Documents
from keeptune.inputs.reader import Reader, ReadOptions, Sources
from keeptune.jobs.facts.teach import quiz
from keeptune.jobs.facts.teach.lesson import Lesson, lesson_for
from keeptune.jobs.facts.teach.recall import Recall, anchor_among
from keeptune.jobs.tune.inputs import Inputs, Request, open_request
from keeptune.jobs.tune.job_file import read_job, with_job, write_job
from keeptune.jobs.tune.plan import Plan, make_plan
from keeptune.jobs.tune.results import export_model, finished_result, measure_run, write_results
from keeptune.jobs.tune.run import open_job, started, with_shared_system
from keeptune.jobs.tune.training import train_model
from keeptune.measure.answers import answering_cost
from keeptune.measure.significance import p_text
from keeptune.models.source import ModelLike, ModelSource
from keeptune.reporting.formats import count
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Knowledge, Result
from keeptune.setup.run import guarded
from keeptune.setup.settings import Config, ConfigFile, TuneSettings, configured
from keeptune.setup.sources import ProbeSources, PromptSource, open_probe_files, probe_entries

_COMMAND = "facts teach"
_RANK = 64
_READINGS = 4  # of each passage
_LONGEST_PASSAGE = 512  # tokens
_UNASKED_SHOWN = 5
_WELL, _GUESSING = 0.8, 0.5


class _Recipe(NamedTuple):
    lr: float  # times the usual
    recall: dict[str, float]  # the settings that differ from each method's own defaults
    anchor: dict[str, float]


# Trimming cannot see what the exercises taught. Completions are running text, and pull on all prose. So with
# them the model is held more firmly, which is stable only at a lower learning rate.
_BY_QUESTIONS = _Recipe(1.5, {}, {"strength": 256, "trim": 0})
_BY_COMPLETIONS = _Recipe(
    0.6,
    {
        "strength": 16,
        "questions": 2,
        "written": 0,
        "completions": 100,
        "regression": 0,
        "late": 1,
        "keep": 0.85,
    },
    {"strength": 96, "trim": 0, "directions": 0},
)


def _recipe(model: ModelSource, documents: Documents, given: Mapping[str, Any]) -> _Recipe:
    """A question finds its statement by the headings. With none, a base model goes by the names.

    A revision goes on as the earlier teaching began, since that one's passages are practised too.
    """
    earlier = model.run.manifest().settings.get("methods", {}).get(Recall.name, {}) if model.run else {}
    topics = [passage.topic for passage in documents.passages]
    completes = {**earlier, **given}.get("completions", 2 * topics.count("") > len(topics))
    return _BY_COMPLETIONS if completes and not Encoder(model.tokenizer).template else _BY_QUESTIONS


def teach(
    model: ModelLike | None = None,
    documents: Sources | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    writer: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    lr: float | None = None,
    lora: int | None = None,
    adapter: bool | None = None,
    four_bit: bool | None = None,
    anchor_data: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    log: str | Sequence[str] | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    probe_tokens: int | None = None,
    prompts: PromptSource = None,
    system: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    earlier_data: Sources | None = None,
    text: bool | None = None,
    keep_rows: bool | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> Result:
    """Teach `model` what `documents` say, and write the model, the scores and a report to the folder `out`.

    If `model` is an earlier teaching's folder, what the documents revise is replaced, and the rest is kept.
    Called again with the same arguments, it resumes from the last checkpoint, or returns the finished result.
    """
    arguments = dict(locals()) | {"data": documents, "scorer": None}
    with guarded(), processes.together():
        if documents is None and "data" not in read_job(config):
            raise InputError("DOCUMENTS is missing. Give the folder or the files to teach.")
        given = with_job(arguments)
        folder = RunFolder(given["out"])
        folder.require_ours_or_empty()
        request, recipe, quizzes = _open(given, folder)
        if folder.finished:
            return finished_result(request)

        plan, lesson = _plan(request, recipe)
        exam = _exam(plan, request.inputs, lesson, recipe, quizzes)
        if exam:
            questions = exam.questions(plan.language.encoder, plan.language.context_length)
            plan = replace(plan, quiz_cost=answering_cost(questions))
        with started(request, plan) as logbook:
            if not folder.finished:  # another command may have finished it meanwhile
                write_job(folder, given, request.settings, plan.resolved())
                trained = train_model(plan, folder, logbook)
                exported = export_model(plan, trained, folder, plan.base.tokenizer)
                asking = trained.objective, plan.language.encoder, plan.language.context_length
                after = exam.replies(exported.model, *asking, "Asking the taught model") if exam else {}
                data = measure_run(plan, trained, exported, folder)
                if exam:
                    gc.collect()
                    base = plan.base.load(plan.placement, plan.loaded_dtype, merge=True)
                    before = exam.replies(base, *asking, "Asking the base model")
                    knowledge = exam.graded(before, after, lesson.words, plan.settings.text)
                    data = data.model_copy(update={"result": _with_knowledge(data.result, knowledge, plan)})
                write_results(request, plan, data, logbook)
            return folder.result()


def _open(given: Mapping[str, Any], folder: RunFolder) -> tuple[Request, _Recipe, dict[str, Reader]]:
    """`tune` opens all but what is this command's own: the method `recall`, and the quizzes."""
    config = ConfigFile(given["config"], given["config"].name)
    tables = dict(config.pop("methods", {}))
    own = dict(tables.pop(Recall.name, {}))
    own |= {"writer": os.fspath(given["writer"])} if given["writer"] else {}
    config["methods"] = tables
    if isinstance(config.get("method"), list):
        config["method"] = [name for name in config["method"] if name != Recall.name] or ["plain"]
    inputs, settings, methods = open_job({**given, "config": config, "eval_learn": None}, folder)
    _require_suitable(inputs, settings, folder)
    documents = Documents(inputs.data)
    recipe = _recipe(inputs.model, documents, own)
    anchor = recipe.anchor | settings.methods.get("anchor", {})
    methods = [
        configured(type(one), anchor, config) if one.name == "anchor" else one
        for one in methods
        if one.name != "plain"
    ]
    usual = {name: one for name, one in recipe.recall.items() if name != "written" or "writer" not in own}
    recall = configured(Recall, usual | own, config)
    for lack, has, unused in (
        ("Without the anchor", anchor_among(methods), {"regression", "late"}),
        ("With no questions", recall.settings.questions, {"writer", "written"}),
    ):
        if (idle := own.keys() & unused) and not has:
            progress.warn(f"{lack}, recall has no use for {' or '.join(sorted(idle))}.")
    names = [recall.name, *(one.name for one in methods)]
    tables = settings.methods | ({recall.name: own} if own else {})
    settings = settings.model_copy(update={"method": names, "methods": tables})
    inputs = replace(inputs, data=documents)
    as_facts = ReadOptions(settings.columns, None, settings.encoding, strict=False, facts=True)
    asked = ColumnRequest(settings.columns, None, strict=False, facts=True)
    # The documents must have every column that --column names, so it cannot name a quiz's own.
    asked.advice = "A quiz needs a header row, with the columns named question and answer. Rename them."
    files = open_probe_files(given["eval_learn"], None, settings)
    sources = (source for _, source in probe_entries(given["eval_learn"]))
    quizzes = {
        file.name: Reader(source, as_facts, asked) for file, source in zip(files, sources, strict=True)
    }
    # As a method's files, they are hashed with the run's inputs, and their paths are not stored.
    hashed = inputs.method_files | {f"quiz {name}": reader for name, reader in quizzes.items()}
    request = open_request(
        _COMMAND, folder, replace(inputs, method_files=hashed), settings, [recall, *methods]
    )
    request.methods[0].trust_remote_code = settings.trust_remote_code  # type: ignore[attr-defined]
    return replace(request, inputs=inputs), recipe, quizzes


def _require_suitable(inputs: Inputs, settings: TuneSettings, folder: RunFolder) -> None:
    earlier = folder.manifest() if folder.finished else None
    if earlier and earlier.command == _COMMAND and earlier.inputs["data"] != inputs.data.digest():
        raise InputError(
            f"{folder.path} was taught other documents, and nothing was changed. To revise what it knows, "
            f"give {folder.path} as the model, and a new --out."
        )
    if inputs.model.labels:
        raise InputError(f"{inputs.model.name} is a classifier. Facts need a causal language model.")
    for name in ("budget", "epochs", "early_stopping", "group_by", "beta", "sft_weight", "chosen_only"):
        if getattr(settings, name):
            raise InputError(f"`keeptune facts teach` has no use for {name}. Remove it from the config.")


def _plan(request: Request, recipe: _Recipe) -> tuple[Plan, Lesson]:
    inputs, asked, stored = request.inputs, request.settings, request.stored
    documents, recall = inputs.data, request.methods[0]
    assert isinstance(documents, Documents) and isinstance(recall, Recall)
    # One passage a step stands in until the steps are known, which takes the earlier stages.
    chosen: dict[str, Any] = {"early_stopping": False, "steps": 1, "batch_size": asked.batch_size or 1}
    chosen["lora"] = _RANK if asked.lora is None else asked.lora
    chosen["window"] = asked.window or min(_LONGEST_PASSAGE, inputs.model.context_length)
    settings = with_shared_system(asked.model_copy(update=chosen), inputs, stored)
    plan = make_plan(inputs, settings, request.methods, stored)
    lesson, plan = lesson_for(plan, documents.passages)
    steps = recall.plan(lesson, stored.get("steps") or asked.steps)
    plan = replace(plan, settings=settings.model_copy(update={"steps": steps}), steps=steps, lr_settled=True)
    if not stored:
        size = asked.batch_size or math.ceil(_READINGS * len(plan.examples) / steps)
        lr = asked.lr or float(f"{recipe.lr * plan.lr:.1e}")
        plan = replace(plan, batch_size=min(size, len(plan.examples)), lr=lr)
    return plan, lesson


def _exam(
    plan: Plan, inputs: Inputs, lesson: Lesson, recipe: _Recipe, quizzes: dict[str, Reader]
) -> quiz.Exam | None:
    assert isinstance(inputs.data, Documents)
    if not plan.probe_tokens:
        if quizzes:
            plan.warnings.add("--probe-tokens 0 turns measuring off, so the quiz is not asked.")
        return None
    documents = inputs.data.documents
    files = {name: quiz.from_file(one, plan.language.encoder, plan.warnings) for name, one in quizzes.items()}
    statements = sum(len(passage.statements) for passage in inputs.data.passages)
    progress.note(f"{count(len(documents), 'document')}, with {count(statements, 'statement')}.")
    own, controls = quiz.from_documents(documents, lesson.words, recipe is _BY_COMPLETIONS)
    asked = {item.source for item in own}
    if unasked := [one.name for one in documents if one.name not in asked]:
        plan.warnings.add(
            f"The report has no question on {count(len(unasked), 'document')}, which the run still teaches: "
            f"{listed(unasked, _UNASKED_SHOWN)}. To measure that, give questions as --eval-learn."
        )
    return quiz.Exam(own, controls, files, statements)


def _with_knowledge(result: Result, knowledge: Knowledge, plan: Plan) -> Result:
    result = result.model_copy(update={"knowledge": knowledge})
    if not (leading := knowledge.leading) or any(fault.harmful for fault in result.faults):
        return result
    name, right, asked = leading[0], leading[1].right, len(leading[1].asked)
    learning = "learned" if right.significant and right.after > right.before else "not learned"
    opening = f"It learned {'some of ' * (right.after < _WELL)}the documents"
    if learning != "learned":
        unclear = right.after > right.before or right.after >= _WELL
        learning = "inconclusive" if unclear else learning
        opening = "The evidence of learning is too thin" if unclear else "It did not learn the documents"
    learned = (
        f"It answers {round(right.after * asked):,} of {count(asked, 'question')} on {name}, against "
        f"{round(right.before * asked):,} before ({p_text(right.p_value)})."
    )
    if control := knowledge.control:
        learned += (
            f" With a made-up name in the question, it gives the real answer in {control.right.after:.0%}."
        )
        if control.right.after > _GUESSING * (knowledge.documents or control).right.after:
            learned += " So it often takes one name for another."
    verdict = result.verdict
    advice = verdict.advice
    if verdict.retention == "forgot":
        advice = "To forget less and learn less, lower keep under [methods.recall] in --config."
    elif right.after < _WELL:
        advice = f"Read what it does not know. For more practice, run again with --steps {2 * plan.steps}."
    elif verdict.retention == "kept":
        advice = "Ask it in your own words, with `keeptune chat` or --eval-learn, before you rely on it."
    kept = re.split(r", (?:and|but) ", verdict.headline, maxsplit=1)[-1]
    link = "and" if (learning == "learned") == (verdict.retention == "kept") else "but"
    said = {
        "learning": learning,
        "learned": learned,
        "advice": advice,
        "headline": f"{opening}, {link} {kept}",
    }
    return result.model_copy(update={"verdict": verdict.model_copy(update=said)})
