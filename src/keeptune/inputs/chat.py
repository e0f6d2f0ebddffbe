"""A conversation as text, with the character spans of its answers and their end tokens."""

import json
import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from keeptune.errors import first_line
from keeptune.inputs.rows import Conversation

Message = dict[str, Any]

# Stands in for a turn's content, to find where a template puts it. Private-use characters.
MARKER = "\ue000\ue001\ue000"


class UnusableRow(Exception):
    """This row cannot be rendered for this model. The message is the reason."""


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: list[tuple[int, int]]


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """Tokens that structure a text and are no part of it."""
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))


class Template:
    """The model's own chat template. It needs no generation tags, and need not be prefix-stable.

    An answer is found by rendering the conversation again with a marker in its place: what the two
    texts share at either end belongs to the template. So a prompt that repeats the answer cannot
    mislead, and what the template adds, such as an empty think block, carries no loss.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template)
        tokens = sorted(control_tokens(tokenizer).values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, tokens)) or r"(?!)")
        self._closing = self.apply(Conversation.of("?", MARKER).messages).partition(MARKER)[2].strip()

    def apply(self, messages: list[Message], tools: list[Message] | None = None, ask: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=ask
            )
        except (TemplateError, TypeError, ValueError, KeyError) as error:
            raise UnusableRow(
                f"the model's chat template refuses it ({first_line(error)}); change the turns to suit it"
            ) from error

    def render(self, conversation: Conversation) -> Rendered:
        messages, tools = spell_out(conversation, self._source)
        text = self.apply(messages, tools)
        self._require_whole(messages, tools, text)
        answers = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            marked = [*messages[:index], {"role": "assistant", "content": MARKER}, *messages[index + 1 :]]
            before, found, after = self.apply(marked, tools).partition(MARKER)
            if not found:
                raise UnusableRow("the model's chat template leaves out its answer; check the template")
            start = len(commonprefix([before, text]))
            end = len(text) - len(commonprefix([after[::-1], text[start:][::-1]]))
            terminated = self._end_of_turn(text, end)
            if terminated is None and index == len(messages) - 1:
                # Without an end token to learn, the tuned model would never stop.
                text += self._tokenizer.eos_token or ""
                terminated = len(text)
            answers.append((start, terminated or end))
        return Rendered(text, answers)

    def _require_whole(self, messages: list[Message], tools: list[Message] | None, text: str) -> None:
        """Templates pass over roles that they do not know, and some cut the reasoning out of answers."""
        for index, message in enumerate(messages):
            if message["role"] in ("system", "tool") and message["content"].strip() not in text:
                # It may only have been escaped, which plain letters never are.
                marked = [*messages[:index], message | {"content": "keeptunemarker"}, *messages[index + 1 :]]
                if "keeptunemarker" not in self.apply(marked, tools):
                    raise UnusableRow(
                        f"the model's chat template leaves out {message['role']} turns; remove them"
                    )
        # Leaving out the reasoning of earlier turns is how such models are meant to be run.
        last = messages[-1]
        thought = (
            last.get("reasoning_content") or last["content"].rpartition("</think>")[0].split("<think>")[-1]
        )
        if last["role"] == "assistant" and thought.strip() not in text:
            raise UnusableRow("the model's chat template cuts out its reasoning; save one that keeps it")

    def _end_of_turn(self, text: str, end: int) -> int | None:
        """Where the control token that closes an answer ends, even if the next turn brings it."""
        for match in self._control.finditer(text):
            if match.end() > end:
                gap = text[end : match.start()].strip()
                return match.end() if self._closing.startswith(gap) else None
        return None


def render_plainly(conversation: Conversation, separator: str, end_token: str) -> Rendered:
    """For a model with no template: prompt then answer, with role names only where turns need them."""
    messages, _ = spell_out(conversation, template="")
    named = [message["role"] for message in messages if message["role"] != "system"] != ["user", "assistant"]
    text, answers = "", []
    for message in messages:
        role, content = message["role"], message["content"]
        if named:
            text += ("\n" if text else "") + f"{role.capitalize()}:\n"
        elif text and role != "assistant":
            text += "\n\n"
        elif text and not text[-1].isspace() and not content[:1].isspace():
            text += separator
        start = len(text)
        text += content
        if role == "assistant":
            text += "" if content.endswith(end_token) else end_token
            answers.append((start, len(text)))
    return Rendered(text, answers)


def spell_out(conversation: Conversation, template: str) -> tuple[list[Message], list[Message] | None]:
    """Write into the turns' text whatever this template would silently leave out."""
    messages = [dict(message) for message in conversation.messages]
    for message in messages:
        if "reasoning_content" not in template and message.get("reasoning_content"):
            message["content"] = (
                f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
            )
        if "tool_calls" not in template and message.get("tool_calls"):
            calls = [_json(call["function"]) for call in message.pop("tool_calls")]
            parts = [message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, parts))
    if not conversation.tools or re.search(r"\btools\b", template):
        return messages, conversation.tools or None
    listing = f"<tools>{_json(conversation.tools)}</tools>"
    if messages[0]["role"] == "system":
        messages[0]["content"] += f"\n\n{listing}"
    else:
        messages.insert(0, {"role": "system", "content": listing})
    return messages, None


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
