"""A client for the chat API that OpenAI defined, and that Ollama, llama.cpp and vLLM serve."""

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import urllib3

from keeptune import progress
from keeptune.errors import InputError, RunError, first_line, listed
from keeptune.inputs.rows import Conversation, Message
from keeptune.reporting.formats import clipped

# Not OPENAI_API_KEY, which would go to whatever address is given.
KEY = "KEEPTUNE_API_KEY"
_AT_ONCE = 8
_CONNECT_SECONDS = 10
_RETRIES = urllib3.Retry(
    3,
    redirect=False,
    allowed_methods=None,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=1,
    raise_on_status=False,
    respect_retry_after_header=False,  # it may ask for hours
)


class Refused(RunError):
    """The server understood a request, and would not take it."""


@dataclass(frozen=True)
class Completion:
    text: str
    stopped: bool  # it ended its turn, and was not cut off
    prompt_tokens: int | None  # as the server rendered and counted them


class Server:
    """Opening one asks it a question, so that a wrong address, name or key fails before any model is read."""

    def __init__(self, url: str, model: str | None, seconds: float) -> None:
        url = url.rstrip("/").removesuffix("/chat/completions")
        self._url, self._seconds = url if urllib3.util.parse_url(url).path else f"{url}/v1", seconds
        self._key = os.environ.get(KEY, "").strip()
        if not re.fullmatch("[!-~]*", self._key):
            raise InputError(
                f"{KEY} holds a space, a line break or a sign that is not ASCII. Set the key alone."
            )
        self._pool = urllib3.PoolManager(
            maxsize=_AT_ONCE,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            retries=_RETRIES,
            timeout=urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds),
        )
        self.model = model or self._only_model()
        self.complete(Conversation([{"role": "user", "content": "Hello"}]), 1)

    def complete(self, conversation: Conversation, tokens: int) -> Completion:
        """The greedy answer. Nothing is sent that could make up for a missing template or stop token."""
        body = {"model": self.model, "messages": list(map(_wire_form, conversation.messages))}
        extras: dict[str, Any] = {"tools": conversation.tools, "chat_template_kwargs": conversation.options}
        if (conversation.options or {}).get("enable_thinking") is False:
            extras["reasoning_effort"] = "none"  # Ollama's way to say so
        given = {key: value for key, value in extras.items() if value}
        reply = self._request("/chat/completions", body | given | {"temperature": 0, "max_tokens": tokens})
        try:
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            calls = [json.dumps(call["function"]) for call in choice["message"].get("tool_calls") or []]
            text = "\n".join(filter(None, [choice["message"].get("content"), *calls]))
            return Completion(
                text, choice["finish_reason"] != "length", int(usage.get("prompt_tokens") or 0) or None
            )
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise self._not_the_api() from error

    def complete_all(self, asked: Sequence[tuple[Conversation, int]]) -> list[Completion | None]:
        """None for a prompt whose tools the server refuses."""

        def one(conversation: Conversation, tokens: int) -> Completion | None:
            try:
                return self.complete(conversation, tokens)
            except Refused:
                if conversation.tools:
                    return None
                raise

        pool, answers = ThreadPoolExecutor(_AT_ONCE), []
        try:
            with progress.bar("Asking the server", len(asked)) as advance:
                for answer in pool.map(lambda pair: one(*pair), asked):
                    answers.append(answer)
                    advance(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return answers

    def _only_model(self) -> str:
        try:
            names = [str(model["id"]) for model in self._request("/models")["data"] or []]
        except (LookupError, TypeError) as error:
            raise self._not_the_api() from error
        if len(names) != 1:
            cure = f"Choose with --served-model: {listed(names, 20, 'or')}" if names else "Load one there"
            raise InputError(f"{self._url} serves {len(names) or 'no'} models. {cure}.")
        return names[0]

    def _request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        try:
            response = self._pool.request(
                "POST" if body else "GET", self._url + path, json=body, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, urllib3.exceptions.ReadTimeoutError):
                raise RunError(
                    f"{self._url} gave no answer in {self._seconds:g} s. Raise served_timeout in --config."
                ) from None
            cause = self._without_key(first_line(reason)).rpartition(": ")[2]
            raise RunError(
                f"Cannot reach {self._url}: {cause}. Start the server, or correct --served."
            ) from None
        text = self._without_key(response.data.decode(errors="replace"))
        said = f"{self._url} answered {response.status}: {clipped(' '.join(text.split()), 200) or 'nothing'}."
        if response.status in (401, 403):
            raise InputError(f"{said} Put its key in the environment variable {KEY}.")
        if response.status == 404 or 300 <= response.status < 400:
            raise InputError(f"{said} Check --served and --served-model.")
        if response.status != 200:
            raise (Refused if response.status in (400, 422) else RunError)(f"{said} Its log may say why.")
        try:
            return json.loads(text)
        except ValueError as error:
            raise self._not_the_api() from error

    def _without_key(self, text: str) -> str:
        """A server may quote it. One as short as a placeholder is also an ordinary word."""
        return text.replace(self._key, "***") if len(self._key) >= 8 else text

    def _not_the_api(self) -> InputError:
        return InputError(
            f"{self._url} does not answer as OpenAI's API does. Give the address that ends in /v1."
        )


def _wire_form(message: Message) -> Message:
    """Without the marks of training, and with a call's arguments as text."""
    sent: Message = {
        key: message[key] for key in ("role", "content", "name", "tool_call_id") if key in message
    }
    for call in message.get("tool_calls") or []:
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        sent.setdefault("tool_calls", []).append({"id": "call00001"} | call | {"function": function})
    return sent
