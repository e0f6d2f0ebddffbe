"""Asking a model questions as a user would, and taking down its greedy answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.chat import UnusableRow, render_plainly
from keeptune.inputs.encode import Encoder, with_system
from keeptune.inputs.fitting import spell_out
from keeptune.inputs.rows import Conversation, Row, Text
from keeptune.models.generate import generate
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import Answer

ANSWER_TOKENS = 128
_MOST_ROWS = 64
_CONTEXT_TOKENS = 8
_TOKENS_PER_MICRO_BATCH_TOKEN = 16  # generating keeps no activations, so far more tokens fit
_GENERATING_OVER_SCORING = 3  # the time that a token takes


@dataclass(frozen=True)
class Question:
    ids: list[int]
    new_tokens: int

    @property
    def cost(self) -> int:
        """In scored tokens."""
        return len(self.ids) + _GENERATING_OVER_SCORING * self.new_tokens


class Said(BaseModel):
    text: str
    tokens: int
    stopped: bool  # it ended its turn, and was not cut off
    runs_on: bool = False  # it did so with a token that its own generation settings do not stop at


def ask(
    model: Any,
    objective: TokenObjective,
    encoder: Encoder,
    questions: Sequence[Question],
    label: str,
    settled: Callable[[int, str, int], bool] | None = None,
) -> list[Said]:
    """`settled` is given a question's index, its answer so far and that answer's tokens. True ends it."""
    if not questions:
        return []
    stop, own = stop_tokens(model, encoder), token_list(model.generation_config.eos_token_id)

    def text(index: int, new: list[int]) -> str:
        # Some tokenizers drop a leading space unless they see what it follows.
        context = questions[index].ids[-_CONTEXT_TOKENS:]
        return encoder.decode(context + new)[len(encoder.decode(context)) :]

    def done(batch: list[int], row: int, new: list[int]) -> bool:
        index = batch[row]
        if len(new) >= questions[index].new_tokens:
            return True
        return settled is not None and settled(index, text(index, new), len(new))

    said, tokens = {}, _TOKENS_PER_MICRO_BATCH_TOKEN * objective.micro_batch_tokens
    with progress.bar(label, len(questions)) as advance:
        for batch in _batches(questions, tokens, getattr(model.config, "max_position_embeddings", tokens)):
            prompts = [questions[index].ids for index in batch]
            most = max(questions[index].new_tokens for index in batch)
            outputs = generate(model, objective, prompts, most, stop=stop, done=partial(done, batch))
            for index, new in zip(batch, outputs, strict=True):
                stopped = new[-1] in stop
                words = new[:-1] if stopped else new
                runs_on = stopped and new[-1] not in own
                said[index] = Said(
                    text=text(index, words), tokens=len(words), stopped=stopped, runs_on=runs_on
                )
            advance(len(batch))
    return [said[index] for index in range(len(questions))]


def stop_tokens(model: Any, encoder: Encoder) -> list[int]:
    return sorted({*encoder.end, *encoder.end_of_turn, *token_list(model.generation_config.eos_token_id)})


def token_list(setting: int | list[int] | None) -> list[int]:
    return [setting] if isinstance(setting, int) else list(setting or [])


def _batches(questions: Sequence[Question], tokens: int, positions: int) -> list[list[int]]:
    """Indices, with prompts of like length together, since a batch is padded to its longest.

    A row that has ended may stay in its batch, so the longest prompt needs room for the longest answer.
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
    answered = Conversation(
        [*conversation.messages, {"role": "assistant", "content": "?"}], conversation.tools
    )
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


def pair_answers(rows: Sequence[Row], before: Sequence[Said], after: Sequence[Said]) -> list[Answer]:
    return [
        Answer(
            line=row.line,
            prompt=_shown(row),
            before=old.text,
            after=new.text,
            stopped_before=old.stopped,
            stopped_after=new.stopped,
        )
        for row, old, new in zip(rows, before, after, strict=True)
    ]


def _shown(row: Row) -> str:
    if isinstance(row.content, Text):
        return row.content.text
    assert isinstance(row.content, Conversation)
    turns = spell_out(Conversation(row.content.messages)).messages
    if len(turns) == 1:
        return turns[0]["content"]
    return "\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)
