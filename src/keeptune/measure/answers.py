"""Asking a model questions as a user would, and taking down its greedy answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.chat import UnusableRow, render_plainly, spell_out
from keeptune.inputs.encode import Encoder, with_system
from keeptune.inputs.rows import Conversation, Row, Text
from keeptune.models.generate import generate
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import Answer

ANSWER_TOKENS = 128
_MOST_ROWS = 64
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


def ask(
    model: Any, objective: TokenObjective, encoder: Encoder, questions: Sequence[Question], label: str
) -> list[Said]:
    if not questions:
        return []
    stop = stop_tokens(model, encoder)
    batches = _batches(questions, _TOKENS_PER_MICRO_BATCH_TOKEN * objective.micro_batch_tokens)
    said = {}
    with progress.bar(label, sum(questions[batch[0]].new_tokens for batch in batches)) as advance:
        for batch in batches:
            prompts, new_tokens = [questions[index].ids for index in batch], questions[batch[0]].new_tokens
            outputs = generate(model, objective.placement, prompts, new_tokens, stop=stop, advance=advance)
            for index, prompt, new in zip(batch, prompts, outputs, strict=True):
                stopped = new[-1] in stop
                words = new[:-1] if stopped else new
                # Some tokenizers drop a leading space unless they see what it follows.
                text = encoder.decode(prompt + words)[len(encoder.decode(prompt)) :]
                said[index] = Said(text=text, tokens=len(words), stopped=stopped)
    return [said[index] for index in range(len(questions))]


def stop_tokens(model: Any, encoder: Encoder) -> list[int]:
    own = model.generation_config.eos_token_id
    return sorted({*encoder.end, *encoder.end_of_turn, *([own] if isinstance(own, int) else own or [])})


def _batches(questions: Sequence[Question], tokens: int) -> list[list[int]]:
    """Indices, grouped by the length allowed to the answer, and then by the question's own."""
    sizes = [(question.new_tokens, len(question.ids)) for question in questions]
    batches: list[list[int]] = []
    for index in sorted(range(len(questions)), key=sizes.__getitem__):
        last = batches[-1] if batches else []
        room = min(_MOST_ROWS, tokens // sum(sizes[index]))
        if last and len(last) < room and sizes[last[0]][0] == sizes[index][0]:
            last.append(index)
        else:
            batches.append([index])
    return batches


def opening(conversation: Conversation, encoder: Encoder) -> str:
    """The text from which the model writes the conversation's next turn."""
    conversation = with_system(conversation, encoder.system)
    if encoder.template:
        messages, tools = spell_out(conversation, str(encoder.tokenizer.chat_template))
        return encoder.template.apply(messages, tools, ask=True)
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
    turns, _ = spell_out(Conversation(row.content.messages), template="")
    if len(turns) == 1:
        return turns[0]["content"]
    return "\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)
