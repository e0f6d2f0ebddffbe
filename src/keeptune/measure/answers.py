"""Generating a model's greedy answers: to questions, as examples for a report, and to see if it reasons."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.chat import UnusableRow, render_plainly
from keeptune.inputs.encode import Encoder, with_system
from keeptune.inputs.rows import Conversation, Row, Text
from keeptune.inputs.template_fields import THINK, adapt_conversation
from keeptune.measure.probes import Probe, builtin_rows
from keeptune.models import tree
from keeptune.models.generate import generate
from keeptune.models.objectives import Objective, TokenObjective
from keeptune.runs.records import BUILTIN_PREFIX, Answer, Generation

ANSWER_TOKENS = 128
_ANY_ANSWER = {"role": "assistant", "content": "?"}
_MOST_ROWS = 64
_TOKENS_PER_MICRO_BATCH_TOKEN = 16  # generating keeps no activations, so far more tokens fit
_GENERATING_OVER_SCORING = 3  # the time that a token takes

_EXAMPLE_TOKENS = 40
_OPENING_TOKENS = 10
_MOST_PROMPTS = 5
_BUILTIN_SHOWN = {BUILTIN_PREFIX + name for name in ("prose", "code", "instructions")}

_THINK, _END_THINK = THINK.opening, THINK.closing
_REASONING_TOKENS = 16


@dataclass(frozen=True)
class Question:
    ids: list[int]
    new_tokens: int


def answering_cost(questions: Sequence[Question]) -> int:
    """The time that they take, in scored tokens. A start that they share is read once."""
    read = tree.size([question.ids for question in questions])
    return read + _GENERATING_OVER_SCORING * sum(question.new_tokens for question in questions)


class GeneratedAnswer(BaseModel):
    text: str
    tokens: int
    stopped: bool  # it ended its turn, and was not cut off
    runs_on: bool = False  # it ended with a token that its own generation settings do not stop at


def ask(
    model: Any,
    objective: TokenObjective,
    encoder: Encoder,
    questions: Sequence[Question],
    label: str,
    is_final: Callable[[int, str, int], bool] | None = None,
) -> list[GeneratedAnswer]:
    """`is_final` gets a question's index, its answer so far and that answer's length. True stops it early."""
    if not questions:
        return []
    own = token_list(model.generation_config.eos_token_id)
    stop = sorted({*encoder.end, *encoder.end_of_turn, *own})

    def text(index: int, new: list[int]) -> str:
        return encoder.decode_answer(questions[index].ids, new)

    def done(batch: list[int], row: int, new: list[int]) -> bool:
        index = batch[row]
        if len(new) >= questions[index].new_tokens:
            return True
        return is_final is not None and is_final(index, text(index, new), len(new))

    answers, tokens = {}, _TOKENS_PER_MICRO_BATCH_TOKEN * objective.micro_batch_tokens
    with progress.bar(label, len(questions)) as advance:
        for batch in _batches(questions, tokens, getattr(model.config, "max_position_embeddings", tokens)):
            prompts = [questions[index].ids for index in batch]
            most = max(questions[index].new_tokens for index in batch)
            outputs = generate(model, objective, prompts, most, stop=stop, done=partial(done, batch))
            for index, new in zip(batch, outputs, strict=True):
                stopped = new[-1] in stop
                words = new[:-1] if stopped else new
                runs_on = stopped and new[-1] not in own
                answers[index] = GeneratedAnswer(
                    text=text(index, words), tokens=len(words), stopped=stopped, runs_on=runs_on
                )
            advance(len(batch))
    return [answers[index] for index in range(len(questions))]


def token_list(setting: int | list[int] | None) -> list[int]:
    return [setting] if isinstance(setting, int) else list(setting or [])


def _batches(questions: Sequence[Question], tokens: int, positions: int) -> list[list[int]]:
    """Indices, with prompts of similar length together, since a batch is padded to its longest.

    A finished row may stay in its batch, so the longest prompt needs room for the longest answer.
    """
    batches: list[list[int]] = []
    for index in sorted(range(len(questions)), key=lambda index: len(questions[index].ids)):
        joined = [*batches[-1], index] if batches else []
        width = len(questions[index].ids) + max((questions[one].new_tokens for one in joined), default=0)
        if joined and width <= positions and len(joined) <= min(_MOST_ROWS, tokens // width):
            batches[-1] = joined
        else:
            batches.append([index])
    return batches


def opening(conversation: Conversation, encoder: Encoder) -> str:
    """The text from which the model writes the conversation's next turn."""
    conversation = with_system(conversation, encoder.system)
    if encoder.template:
        return encoder.template.text(conversation, ask=True)
    answered = Conversation([*conversation.messages, _ANY_ANSWER], conversation.tools)
    rendered = render_plainly(answered, encoder.separator, encoder.tokenizer.eos_token or "")
    return rendered.text[: rendered.answers[-1][0]]


def own_question(row: Row, encoder: Encoder, context_length: int, new_tokens: int) -> Question:
    where, content = f"{row.file}, line {row.line}", row.content
    if isinstance(content, Text) and encoder.template:
        content = Conversation([{"role": "user", "content": content.text}])
    assert isinstance(content, Text | Conversation)
    try:
        text = content.text if isinstance(content, Text) else opening(content, encoder)
    except UnusableRow as error:
        raise InputError(f"{where}: {error}.") from error
    ids = encoder.bare(text) if encoder.template else encoder.texts([text])[0]
    room = context_length - len(ids)
    if room < new_tokens:
        cure = f", or set answer_tokens = {room} in --config" if room > 0 else ""
        raise InputError(
            f"{where}: the prompt is too long. Its {len(ids):,} tokens and {new_tokens:,} for the answer "
            f"are more than the model's {context_length:,}. Shorten it{cure}."
        )
    return Question(ids, new_tokens)


def pair_answers(
    rows: Sequence[Row], before: Sequence[GeneratedAnswer], after: Sequence[GeneratedAnswer]
) -> list[Answer]:
    triples = zip(rows, before, after, strict=True)
    return [paired_answer(row.line, _shown(row), old, new) for row, old, new in triples]


def paired_answer(line: int, prompt: str, old: GeneratedAnswer, new: GeneratedAnswer) -> Answer:
    return Answer(
        line=line,
        prompt=prompt,
        before=old.text,
        after=new.text,
        stopped_before=old.stopped,
        stopped_after=new.stopped,
    )


def _shown(row: Row) -> str:
    if isinstance(row.content, Text):
        return row.content.text
    assert isinstance(row.content, Conversation)
    turns = adapt_conversation(Conversation(row.content.messages)).messages
    if len(turns) == 1:
        return turns[0]["content"]
    return "\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)


@dataclass(frozen=True)
class Prompt:
    probe: str
    ids: list[int]


def choose_prompts(probes: Sequence[Probe], context_length: int) -> list[Prompt]:
    """A few short prompts whose continuations a person can read beside the figures."""
    prompts = []
    for probe in probes:
        if probe.private or (probe.builtin and probe.name not in _BUILTIN_SHOWN):
            continue
        openings = []
        for item in probe.items[:8]:
            tokens = item.parts[0]
            end = tokens.trained.index(True) if item.has_answer else min(_OPENING_TOKENS, len(tokens) // 2)
            if end + _EXAMPLE_TOKENS <= context_length:
                openings.append(tokens.ids[:end])
        shortest = sorted(openings, key=len)[: 1 + (probe.role == "learn")]
        prompts += [Prompt(probe.name, ids) for ids in shortest]
    return prompts[: _MOST_PROMPTS - 2] + prompts[_MOST_PROMPTS - 2 :][-2:]


def continue_prompts(model: Any, objective: Objective, encoder: Encoder, prompts: list[Prompt]) -> list[str]:
    if not prompts:
        return []
    ids = [prompt.ids for prompt in prompts]
    with progress.bar("Generating examples", len(ids)) as advance:
        outputs = generate(model, objective, ids, _EXAMPLE_TOKENS, stop=encoder.control, advance=advance)
    return [encoder.decode_after(prompt, new) for prompt, new in zip(ids, outputs, strict=True)]


def pair_generations(
    prompts: list[Prompt], before: list[str], after: list[str], encoder: Encoder
) -> list[Generation]:
    return [
        Generation(probe=prompt.probe, prompt=encoder.decode(prompt.ids), before=old, after=new)
        for prompt, old, new in zip(prompts, before, after, strict=True)
    ]


def measure_reasoning(
    model: Any, objective: Objective, encoder: Encoder, context_length: int, own: Encoder
) -> list[bool]:
    """For each built-in instruction, whether the answer opens with reasoning. Empty for other models.

    Tuning on plain answers can silence reasoning with no rise in loss. The base's `encoder` decides what is
    asked, and the model's `own` renders it.
    """
    if not (marks := encoder.template and encoder.template.reasoning):
        return []
    with builtin_rows("instructions") as reader:
        contents = [row.content for row in reader if isinstance(row, Row)]
    asked = [one.messages[0]["content"] for one in contents if isinstance(one, Conversation)]
    room = context_length - _REASONING_TOKENS
    asked = [text for text in asked if len(encoder.bare(encoder.question(text, reasoning=True))) <= room]
    asked = [own.question(text, reasoning=True) for text in asked]
    prompts = [own.bare(text)[-room:] for text in asked]
    if not prompts:
        return []
    with progress.bar("Looking for reasoning", len(prompts)) as advance:
        answers = generate(model, objective, prompts, _REASONING_TOKENS, stop=own.end, advance=advance)
    # Some templates open the block themselves.
    opened = _THINK if asked[0].rstrip().endswith(marks.opening) else ""
    return [has_reasoning(opened + own.decode_answer([], answer)) for answer in answers]


def without_reasoning(opening: str, encoder: Encoder) -> str:
    """Append an empty think block, or the like, so that a short answer is not all reasoning."""
    marks = encoder.template and encoder.template.reasoning
    if not marks or opening.rstrip().endswith(marks.closing):
        return opening
    if marks != THINK:
        is_open = opening.rstrip().endswith(marks.opening)
        return opening + (marks.closing if is_open else encoder.decode(encoder.lead_in))
    opened = opening.rstrip() if opening.rstrip().endswith(_THINK) else opening + _THINK
    return f"{opened}\n\n{_END_THINK}\n\n"


def after_reasoning(answer: str) -> str:
    """What follows the think block, which is nothing while that is still open."""
    return "" if is_reasoning(answer) else answer.rpartition(_END_THINK)[2]


def is_reasoning(answer: str, expected: bool = False) -> bool:
    """Whether the think block is still open. If reasoning is `expected`, the template may have opened it."""
    return _END_THINK not in answer and (expected or answer.lstrip().startswith(_THINK))


def has_reasoning(answer: str) -> bool:
    return bool(re.match(rf"\s*{_THINK}\s*(?!{_END_THINK})\S", answer))
