"""A chat template of the user's own, in place of the model's."""

import copy
from pathlib import Path

from keeptune import progress
from keeptune.errors import InputError, first_line
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Conversation
from keeptune.inputs.similarity import exchange
from keeptune.models.source import ModelSource


def with_chat_template(source: ModelSource, file: str | None) -> ModelSource:
    """Both models are then measured with that template, and it is saved with the tuned one."""
    if file is None:
        return source
    if source.labels:
        raise InputError(f"{source.name} is a classifier, and has no chat. Leave out --chat-template.")
    tokenizer = copy.copy(source.tokenizer)  # the caller may have passed it
    try:
        tokenizer.chat_template = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read --chat-template: {first_line(error)[:200]}. Give the path of a Jinja file in UTF-8."
        ) from error
    try:
        encoder = Encoder(tokenizer)
    except InputError as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(f"{file} cannot render a question and its answer: {cause}.") from error
    if not encoder.template:
        raise InputError(f"{file} is empty. Write a Jinja chat template in it.")
    sample = exchange(encoder.conversation(Conversation.of("?", "!")), encoder)
    if sample and (ending := sample.answer.rpartition("!")[2].strip()):
        progress.warn(
            f"{file} ends an answer with {ending}, which is no special token of this model and will show in "
            "its answers. End the turn with {{ eos_token }} instead."
        )
    source = copy.copy(source)
    source.tokenizer = tokenizer
    return source
