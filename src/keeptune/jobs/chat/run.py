"""`keeptune chat`: a conversation, rendered as in training and answered as the model was measured."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Conversation, Message
from keeptune.inputs.system_prompt import default_system
from keeptune.jobs.chat import screen
from keeptune.jobs.chat.records import Transcript, Turn
from keeptune.measure.answers import opening, token_list
from keeptune.models.generate import generate
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelSource
from keeptune.setup.origin import run_of, starting_model, trained_system
from keeptune.setup.rows import objective_for
from keeptune.setup.run import guarded


def chat(
    run: str | os.PathLike[str],
    *,
    base: bool = False,
    base_model: str | os.PathLike[str] | None = None,
    prompt: str | Sequence[str] | None = None,
    system: str | None = None,
    max_new_tokens: int = 1024,
    trust_remote_code: bool = False,
) -> Transcript:
    """Print the model's greedy answers as it writes them, and return the conversation.

    The turns are `prompt`, or else the lines of standard input. Raises InputError or RunError.
    """
    with guarded():
        if max_new_tokens < 1:
            raise InputError("--max-new-tokens must be at least 1.")
        tuned = ModelSource(run, trust_remote_code)
        folder = run_of(tuned)
        if folder and tuned.adapter and tuned.base and folder.manifest().settings.get("four_bit"):
            tuned.base = ModelSource(tuned.base.address, trust_remote_code, four_bit=True)
        if system is None and folder:
            system = trained_system(folder)
        if system is None:  # an export has it in its template alone, and the base must get it too
            system = default_system(tuned.tokenizer)
        sources = {"Tuned": tuned}
        if base_model is not None:
            sources["Base"] = ModelSource(base_model, trust_remote_code)
        elif base:
            sources["Base"] = starting_model(tuned, folder)
        for source in sources.values():
            if source.labels:
                raise InputError(f"{source.name} is a classifier, and cannot chat. Give a language model.")

        export = folder.result().export if folder else None
        separator = export.prompt_separator if export else None
        speakers = {
            label: _Speaker(source, system, separator, max_new_tokens) for label, source in sources.items()
        }
        if system:
            progress.note(f"System prompt: {system}")
        prompts = [prompt] if isinstance(prompt, str) else prompt
        return Transcript(system=system, turns=_converse(speakers, prompts))


def _converse(speakers: dict[str, "_Speaker"], prompts: Sequence[str] | None) -> list[Turn]:
    # Someone at the keyboard can try again. A script must learn that a prompt went unanswered.
    attended, turns = prompts is None and sys.stdin.isatty(), []
    for prompt in screen.typed_prompts() if prompts is None else prompts:
        if prompt == screen.NEW:
            for speaker in speakers.values():
                speaker.history.clear()
            continue
        try:
            asked = [speaker.encode(prompt) for speaker in speakers.values()]
        except InputError as error:
            if not attended:
                raise
            progress.fail(str(error))
            continue
        try:
            with screen.side_by_side([*speakers]) if len(speakers) > 1 else screen.streaming() as show:
                written = [
                    speaker.write(ids, partial(show, index))
                    for index, (speaker, ids) in enumerate(zip(speakers.values(), asked, strict=True))
                ]
        except KeyboardInterrupt:
            if not attended:
                raise
            progress.note("Stopped. This turn is left out of the conversation.")
            continue
        answers = [
            speaker.accept(prompt, ids, new)
            for speaker, ids, new in zip(speakers.values(), asked, written, strict=True)
        ]
        turns.append(Turn(prompt=prompt, answer=answers[0], base_answer=answers[1] if answers[1:] else None))
    return turns


class _Speaker:
    """One model, and its own side of the conversation."""

    def __init__(self, source: ModelSource, system: str | None, separator: str | None, most_tokens: int):
        placement = choose_placement()
        self._name, self._context, self._most_tokens = source.name, source.context_length, most_tokens
        self._encoder = encoder = Encoder(source.tokenizer, system, "\n" if separator is None else separator)
        self._answers = bool(encoder.template or system) or separator is not None  # or else it continues text
        self._model = source.load(placement)
        self._objective = objective_for(encoder, placement, None).fitted(self._model)
        own = token_list(self._model.generation_config.eos_token_id)
        self._stop = {*encoder.end, *encoder.end_of_turn, *own}
        self.history: list[Message] = []
        if not encoder.template:
            does = "answers each prompt on its own" if self._answers else "continues each prompt as text"
            progress.note(f"{self._name} has no chat template, so it {does}.")

    def encode(self, prompt: str) -> list[int]:
        """The prompt after as many of the latest turns as leave room for an answer."""
        room = self._context - min(self._most_tokens, self._context // 2)
        for first in range(0, len(self.history) + 1, 2):
            ids = self._tokens([*self.history[first:], {"role": "user", "content": prompt}])
            if len(ids) <= room:
                break
        if not 0 < len(ids) < self._context:
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and {self._name} takes 1 to {self._context - 1:,}. "
                "Give another."
            )
        if first:
            progress.note(f"The earliest turns no longer fit the context of {self._name}, and are dropped.")
            del self.history[:first]
        return ids

    def _tokens(self, messages: list[Message]) -> list[int]:
        encoder = self._encoder
        try:
            text = opening(Conversation(messages), encoder) if self._answers else messages[-1]["content"]
        except UnusableRow as error:
            raise InputError(f"{self._name} cannot take this conversation: {error}.") from error
        return encoder.bare(text) if encoder.template else encoder.texts([text])[0]

    def write(self, ids: list[int], show: Callable[[str], None]) -> list[int]:
        def watch(_: int, new: list[int]) -> bool:
            show(self._text(ids, new).rstrip("\ufffd"))  # a character may have bytes still to come
            return False

        most = min(self._most_tokens, self._context - len(ids))
        (new,) = generate(self._model, self._objective, [ids], most, stop=self._stop, done=watch)
        show(self._text(ids, new))
        return new

    def accept(self, prompt: str, ids: list[int], new: list[int]) -> str:
        """Add a finished turn to the conversation, and give its answer."""
        if new[-1] not in self._stop:
            limit = "--max-new-tokens" if len(new) == self._most_tokens else "the end of its context"
            progress.note(f"{self._name} was cut off after {len(new):,} tokens, by {limit}.")
        if self._encoder.template:
            # A template writes the special tokens itself, such as those around a channel of reasoning.
            marks = [at for at, token in enumerate(new[:-1], 1) if token in self._encoder.control]
            words = self._text(ids, new[max(marks, default=0) :])
            self.history += [{"role": "user", "content": prompt}, {"role": "assistant", "content": words}]
        return self._text(ids, new)

    def _text(self, ids: list[int], new: list[int]) -> str:
        return self._encoder.decode_after(ids, new[:-1] if new[-1] in self._stop else new)
