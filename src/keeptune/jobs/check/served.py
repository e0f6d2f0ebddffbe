"""`check --served`: the tuned model's questions, asked again of a server, and why its answers differ."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, as_conversation, with_system
from keeptune.inputs.rows import Conversation, Labelled, Row
from keeptune.inputs.system_prompt import default_system
from keeptune.jobs.check.server import Completion, Refused, Server
from keeptune.jobs.check.settings import ComparisonSettings
from keeptune.measure.answers import GeneratedAnswer, Question, after_reasoning, opening, own_question
from keeptune.measure.behaviour import BehaviourEval, ScoredAnswer
from keeptune.measure.scoring import Retokenization
from keeptune.measure.significance import AnswerMetrics, p_text
from keeptune.measure.statistics import paired_accuracy
from keeptune.measure.task_score import TaskEval
from keeptune.reporting.privacy import base_name
from keeptune.runs.records import Answer, Cause, RunData, Served, Spillover
from keeptune.setup.measurement import Measurement, ModelOutputs
from keeptune.setup.sources import ProbeFile

_EXAMPLES = 3
_FEWEST = 3  # answers that must show a symptom
_HELLO = Conversation([{"role": "user", "content": "Hello"}])
_EXPORT = "Serve what `keeptune export` writes"
_CURES: dict[Cause, str] = {
    "template": f"{_EXPORT}, which has the chat template. For Ollama, create the model from that Modelfile.",
    "system prompt": f"{_EXPORT}, which has the system prompt. If requests carry one, give --system.",
    "stop token": f"{_EXPORT}, which has the stop tokens, and give the server no others.",
    "tokenizer": "Put llama.cpp's convert_hf_to_gguf.py on the PATH, and export it with --quantize f16.",
    "quantisation": "Export it with more bits, such as --quantize q8_0 or f16. If it has 16, make sure that "
    "the server has these weights, and no repetition penalty.",
}


@dataclass(frozen=True)
class _Pair:
    """One prompt, answered here and by the server."""

    line: int
    prompt: str
    question: Question
    local: GeneratedAnswer  # with no text under --no-text
    served: GeneratedAnswer
    completion: Completion | None  # None where the server refused the prompt's tools
    tools: bool
    worse: bool

    @property
    def texts(self) -> tuple[str, str]:
        local, served = (after_reasoning(said.text).strip() for said in (self.local, self.served))
        return local, served

    @property
    def extra_tokens(self) -> int | None:
        """In the server's prompt. Not for tools, whose JSON each server spaces in its own way."""
        count = self.completion.prompt_tokens if self.completion and not self.tools else None
        return None if count is None else count - len(self.question.ids)


class ServedCheck:
    def __init__(
        self,
        settings: ComparisonSettings,
        measurement: Measurement,
        translation: Retokenization | None,
        files: Sequence[ProbeFile],
        warnings: progress.Warnings,
    ) -> None:
        assert settings.served
        self._text = settings.text
        self._task, self._behaviour, self._encoder = measurement.evals(translation)
        # A prompt that ships in the template is the server's to supply.
        shipped = default_system(self._encoder.tokenizer)
        self._system = None if self._encoder.system == shipped else self._encoder.system
        plain = next((index for index, case in enumerate(self._behaviour.cases) if not case.tool), None)
        if plain is not None and self._tokens(self._asking(plain)) != self._behaviour.questions[plain].ids:
            self._behaviour = BehaviourEval()
            warnings.add("The served model's behaviour is not scored: no request can turn its reasoning off.")
        self._rows = _conversations(self._task, measurement.encoder, files)
        if not self._rows:
            self._task = TaskEval()
            cure = "Give --eval-learn FILE, with prompts and their answers."
            if not self._behaviour.cases:
                raise InputError(f"--served has nothing to ask, since no behaviour is measured. {cure}")
            warnings.add(f"The served model's task is not scored. {cure}")
        self._server = Server(settings.served, settings.served_model, settings.served_timeout)

    def added_to(self, run: RunData, base: ModelOutputs, local: ModelOutputs) -> RunData:
        served, result = self._compare(base, local), run.result
        update: dict[str, object] = {"served": served}
        if not served.passed and served.cause:
            headline = f"The served model does worse than the local one. Likely cause: {served.cause}."
            said = {"headline": headline, "advice": _CURES[served.cause]}
            update["verdict"] = result.verdict.model_copy(update=said)
            if budget := result.budget:
                reasons = ["the served model does worse than the local one", *budget.reasons]
                update["budget"] = budget.model_copy(
                    update={"outcome": "over", "passed": False, "reasons": reasons}
                )
        return run.model_copy(update={"result": result.model_copy(update=update)})

    def _compare(self, base: ModelOutputs, local: ModelOutputs) -> Served:
        task, behaviour, encoder = self._task, self._behaviour, self._encoder
        conversations = [*self._rows, *map(self._asking, range(len(behaviour.cases)))]
        questions, count = [*task.questions, *behaviour.questions], len(self._rows)
        sent = [with_system(one, self._system) for one in conversations]
        got = self._server.complete_all(
            [(one, asked.new_tokens) for one, asked in zip(sent, questions, strict=True)]
        )

        own_replies = local.behaviour[: len(behaviour.cases)]
        pairs, attempts, replies = [], [], []
        for index, (row, mine) in enumerate(zip(task.rows, local.task, strict=False)):
            said = self._as_stopped(got[index], index, task.is_final)
            attempts.append(task.scored(row, said, encoder, self._text))
            own = GeneratedAnswer(text=mine.text, tokens=0, stopped=mine.stopped)
            worse, tools = attempts[-1].score < mine.score, bool(sent[index].tools)
            pairs.append(_Pair(row.line, row.prompt, questions[index], own, said, got[index], tools, worse))
        for index, (case, own) in enumerate(zip(behaviour.cases, own_replies, strict=True)):
            at = count + index
            said = self._as_stopped(got[at], index, behaviour.is_final)
            replies.append(behaviour.scored(case, said, self._text))
            worse = any(passed and not replies[-1].passed[rule] for rule, passed in own.passed.items())
            pairs.append(
                _Pair(case.line, case.prompt, questions[at], own, said, got[at], bool(case.tool), worse)
            )

        score = task.summarise(local.task, attempts, text=False)
        spillover = _spillover(behaviour, base.behaviour, local.behaviour, replies)
        passed = behaviour.summarise(behaviour.pair(own_replies, replies, keep_text=False))
        shares, _ = AnswerMetrics(None, spillover, passed).corrected({})
        gaps = list(map(str, shares.regressions({})))
        if score and score.significant and score.after < score.before:
            chance = "" if score.p_value is None else f" ({p_text(score.p_value)})"
            gaps.insert(0, f"the task score fell from {score.before:.0%} to {score.after:.0%}{chance}")

        worse_pairs = [pair for pair in pairs if pair.worse]
        cause, evidence = self._diagnose(pairs, bool(gaps))
        # A wrong setting needs no test of chance. Rounding and another split into tokens always move a few.
        failed = bool(gaps or (worse_pairs and cause in ("template", "system prompt", "stop token")))
        return Served(
            model=base_name(self._server.model),
            passed=not failed,
            task=score,
            behaviour=shares.behaviour,
            spillover=shares.spillover,
            prompts=len(pairs),
            same=sum(len(set(pair.texts)) == 1 for pair in pairs) if self._text else None,
            gaps=gaps,
            cause=cause,
            evidence=evidence,
            examples=[_example(pair) for pair in worse_pairs[:_EXAMPLES] if self._text],
        )

    def _asking(self, index: int) -> Conversation:
        case, ids = self._behaviour.cases[index], self._behaviour.questions[index].ids
        # The local model's prompt closes the think block, so that a short answer is not all reasoning.
        closed = not after_reasoning(self._encoder.decode(ids)).strip()
        options = {"enable_thinking": False} if closed else None
        return Conversation([{"role": "user", "content": case.prompt}], case.tools, options)

    def _tokens(self, conversation: Conversation) -> list[int]:
        return own_question(Row(conversation, "", 0), self._encoder, sys.maxsize, 1).ids

    def _as_stopped(
        self, completion: Completion | None, index: int, is_final: Callable[[int, str, int], bool]
    ) -> GeneratedAnswer:
        """Cut where the local model would have been stopped, so that both are judged on as much text."""
        if completion is None:
            return GeneratedAnswer(text="", tokens=0, stopped=True)
        ids = self._encoder.bare(completion.text)
        for tokens in range(1, len(ids) + 1):
            if is_final(index, text := self._encoder.decode(ids[:tokens]), tokens):
                return GeneratedAnswer(text=text, tokens=tokens, stopped=False)
        return GeneratedAnswer(text=completion.text, tokens=len(ids), stopped=completion.stopped)

    def _diagnose(self, pairs: Sequence[_Pair], gap: bool) -> tuple[Cause | None, str]:
        """The API does not show the prompt that a server renders, but it does count its tokens."""
        counted = [pair for pair in pairs if pair.extra_tokens is not None]
        extras = [pair.extra_tokens for pair in counted if pair.extra_tokens]
        if 2 * len(extras) > len(counted) and (setting := self._setting_that_differs()):
            extra = median_low(extras)
            size = f"The server's prompts have about {abs(extra)} {'more' if extra > 0 else 'fewer'} tokens"
            fixed = ", but not when a request has its own system prompt" * (setting == "system prompt")
            return setting, f"{size} than the local model's{fixed}."
        if evidence := _wrong_stops(pairs):
            return "stop token", evidence
        if refused := sum(pair.completion is None for pair in pairs):
            return "template", f"The server refused {refused} prompts that offer tools."
        if not gap:
            return None, ""
        if not counted:
            few = 2 * sum(len(set(pair.texts)) == 1 for pair in pairs) < len(pairs)
            guess = "The server counts no tokens, so this is a guess. Check its system prompt too."
            return "template" if few else "quantisation", guess
        worse = [bool(pair.extra_tokens) for pair in counted if pair.worse]
        if 2 * sum(worse) > len(worse):
            return (
                "tokenizer",
                f"It counts other tokens in {sum(worse)} of the {len(worse)} prompts that got worse.",
            )
        alike = f"{len(counted) - len(extras)} of {len(counted)} prompts are as long as the local model's"
        return "quantisation", f"{alike}, and the server stops as that does."

    def _setting_that_differs(self) -> Cause | None:
        """By prompts so plain that any tokenizer splits them alike."""

        def counts(system: str | None) -> tuple[int | None, int]:
            asked = with_system(_HELLO, system)
            return self._server.complete(asked, 1).prompt_tokens, len(self._tokens(asked))

        if len(set(usual := counts(self._system))) == 1:
            return None
        try:
            if len(set(counts("Be brief"))) > 1:
                return "template"
        except (InputError, Refused):
            return "template"
        # The server may have the right system prompt, and only split it into other tokens.
        system = self._encoder.system or default_system(self._encoder.tokenizer)
        return None if system and counts(system)[0] == usual[0] else "system prompt"


def _conversations(task: TaskEval, encoder: Encoder, files: Sequence[ProbeFile]) -> list[Conversation]:
    """The turns before each answer of the task. A probe has only tokens, so its file is read again."""
    lines = {row.line for row in task.rows}
    found: dict[int, list[tuple[list[int], int, Conversation]]] = {}  # a row's tokens, and a prompt's count
    for row in (row for file in files if file.name == task.probe for row in file.reader):
        if isinstance(row, Row) and row.line in lines and isinstance(row.content, Conversation | Labelled):
            whole = as_conversation(row.content) if isinstance(row.content, Labelled) else row.content
            try:
                ids = encoder.conversation(whole).ids
            except UnusableRow:
                continue
            # The task's answer is the last that fits the length limit, which may not be the row's last.
            for end, turn in enumerate(whole.messages):
                if turn["role"] == "assistant" and end:
                    asked = Conversation(whole.messages[:end], whole.tools, whole.options)
                    found.setdefault(row.line, []).append(
                        (ids, len(encoder.bare(opening(asked, encoder))), asked)
                    )
    chosen = []
    for wanted in task.rows:
        size = len(wanted.prompt_ids)
        fitting = [one for one in found.get(wanted.line, []) if one[0][:size] == wanted.prompt_ids]
        if not fitting:
            return []
        chosen.append(min(fitting, key=lambda one: abs(one[1] - size))[2])
    return chosen


def _spillover(
    behaviour: BehaviourEval,
    base: Sequence[ScoredAnswer],
    local: Sequence[ScoredAnswer],
    served: Sequence[ScoredAnswer],
) -> Spillover | None:
    """From the local model to the served one. The base's answers decide what counts as the job's style."""
    ordinary = [index for index, case in enumerate(behaviour.cases) if not case.asks_for_form]
    has_style = behaviour.style.detector([base[index].marks for index in ordinary])
    pairs = (
        [(has_style(local[at].marks), has_style(served[at].marks)) for at in ordinary] if has_style else []
    )
    if not (share := paired_accuracy(pairs)):
        return None
    flips, figures = share.flips, share.model_dump(exclude={"flips"})
    return Spillover(items=len(pairs), began=flips.wrong_to_right, ended=flips.right_to_wrong, **figures)


def _wrong_stops(pairs: Sequence[_Pair]) -> str:
    """Empty unless the server often gives the local answer and then goes on, or ends in the middle of it."""
    ended = [pair for pair in pairs if pair.local.stopped]
    on = sum(not pair.served.stopped and pair.texts[1].startswith(pair.texts[0]) for pair in ended)
    if on >= max(_FEWEST, len(ended) / 2):
        return f"The server writes on past the end of {on} of the {len(ended)} answers that end here."
    starts = [pair.texts for pair in pairs if pair.served.stopped and pair.served.text.strip()]
    early = sum(local != served and local.startswith(served) for local, served in starts)
    return f"The server ends {early} answers too early." if early >= max(_FEWEST, len(pairs) / 20) else ""


def _example(pair: _Pair) -> Answer:
    return Answer(
        line=pair.line,
        prompt=pair.prompt,
        before=pair.local.text,
        after=pair.served.text,
        stopped_before=pair.local.stopped,
        stopped_after=pair.served.stopped,
    )
