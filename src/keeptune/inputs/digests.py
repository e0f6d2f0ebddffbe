"""Telling equal rows by a 64-bit hash."""

import hashlib
import re

from keeptune.inputs.rows import Choice, Cloze, Content, Conversation, Labelled, Text

# Whole words, a block at a time: all those of a long row at once would take ten times its size.
_BLOCK = re.compile(r"\S.{0,65536}\S*", re.DOTALL)


def content_digest(content: Content) -> int:
    """Equal for rows that differ only in spacing. Case counts: in code and notation it has meaning."""
    match content:
        case Text():
            parts = [content.text]
        case Conversation():
            turns = [message for message in content.messages if message["role"] != "system"]
            parts = [message["content"] + str(message.get("tool_calls") or "") for message in turns]
        case Cloze():
            parts = [content.context, content.continuation]
        case Choice():
            parts = [content.query, content.choices[content.gold]]
        case Labelled():
            parts = [content.text, content.pair or "", content.label]
    return text_digest(" ".join(" ".join(block.split()) for block in _BLOCK.findall(" ".join(parts))))


def text_digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little")
