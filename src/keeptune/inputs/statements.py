"""Documents as short statements, each with the topic that it needs to stand alone.

A statement is a sentence, a list item or a table's cell, in the document's own words. Nothing is reworded,
so nothing false is taught.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

import yaml

# In characters.
_LONGEST_STATEMENT, _LONGEST_PASSAGE, _LONGEST_TITLE, _SHORTEST_WRAP, _SHORT_ITEM = 260, 600, 80, 45, 30
_WRAPPED_SPACES = 3  # a line with fewer is more likely a heading than part of a sentence
_LOWEST = 7  # the level of a heading that has no mark

_FRONT_MATTER = re.compile(r"\A--- *\n([\w-]+:.*?)\n--- *(?:\n|\Z)", re.DOTALL)
# Markup within code is the code's own, so each pattern for markup also matches code, to pass over it.
_CODE = r"(?P<code>(?P<fence>`{3,}|~{3,})(?s:.*?)(?P=fence)|`[^`\n]*`)"
_COMMENT = re.compile(rf"<!--(?s:.*?)-->|{_CODE}")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})[^`~]*$")
_HEADING = re.compile(r"(#{1,6})\s+(.*?)(?:\s#+)?\s*$")
_QUOTE = re.compile(r"^\s*(?:>(?:\s|$))+")
_RULE = re.compile(r"\s*([-=*_~])\1{2,}\s*$")
_ITEM = re.compile(r"\s*(?:[-*+•]|\d{1,3}[.)])\s+(.*)")
_TABLE_RULE = re.compile(r"[\s:|-]*-[\s:|-]*$")
_LINK = re.compile(rf"!?\[([^\[\]]*)\]\(((?:[^()]++|\([^()]*+\))*+)\)|{_CODE}")
_OUTSIDE = re.compile(r"(?i)<?(?:mailto:|tel:|(?=[a-z]+://))([^\s>]*[^\s>/])")  # and its address
ADDRESS = re.compile(r"[A-Za-z]{2,8}://\S*[^\s_*]")
_EMPHASIS = re.compile(r"(?<!\w)(\*{1,3}|_{1,2})(?=\S)([^*]{1,200}?)(?<=\S)\1(?!\w)|" + _CODE)
_ABBREVIATION = re.compile(r"(?:\b[A-Z]|\b(?:Mrs?|Ms|Dr|Prof|St|Sr|Jr|No|Inc|Ltd|Co|vs|approx|e\.g|i\.e))\.$")
# Text from a PDF or a web page may have lost the space between two sentences.
_SENTENCE_END = re.compile(
    r"[.!?]+[\"'”’)]*\s+(?=[^\sa-z])|[。！？]+|[।॥؟۔]+[\"”»)]*|(?<=[a-z\d)]{2})\.(?=[A-Z][a-z]+ )"
)
_STOP = re.compile(r"[.!?:。！？।॥؟۔][\"'”’»)]*$")
_UNFINISHED = re.compile(r" (?:an?|the|of|by|to|at|from|with|and|or)$")
_CUTS = [re.compile(rf".{{60,}}{cut}", re.DOTALL) for cut in (r"[;；]", r"[,，、]\s?(?!\d)", r"\s")]


@dataclass(frozen=True)
class Statement:
    text: str
    topic: str  # the headings above it; empty if there are none
    lead_in: str = ""  # the sentence that opens its list, or the question that it answers

    @property
    def standalone(self) -> str:
        if self.topic.casefold().removeprefix("the ") in self.text.casefold():
            return self.text
        return f"{self.topic}{':' * (self.topic[-1] not in '?؟:.')} {self.text}"


@dataclass(frozen=True)
class Passage:
    """Neighbouring statements on one topic."""

    topic: str
    statements: list[Statement] = field(default_factory=list)

    @property
    def body(self) -> str:
        runs = groupby(self.statements, attrgetter("lead_in"))
        return " ".join(" ".join([lead_in, *(one.text for one in run)]).lstrip() for lead_in, run in runs)

    @cached_property
    def text(self) -> str:
        """A run stores only this, and a revision must find the statements in it again with `passages_in`.

        So where they would run together in a paragraph, they are a list.
        """
        paragraph = f"{self.topic}\n{self.body}".lstrip()
        found = [one.text for passage in passages_in(paragraph) for one in passage.statements]
        if found == [one.text for one in self.statements]:
            return paragraph
        runs = groupby(self.statements, attrgetter("lead_in"))
        parts = ("\n".join([lead_in, *map(_as_item, run)]).lstrip() for lead_in, run in runs)
        return f"{self.topic}\n" + "\n\n".join(parts)


def _as_item(statement: Statement) -> str:
    """Code is fenced, or its lines and its markup would be lost."""
    text = statement.text
    is_code = [one.text for one in _statements(f"- {text}", "", "")] != [text]
    return f"````\n{text}\n````" if is_code else f"- {text}"


def passages_in(text: str) -> list[Passage]:
    """The inverse of `Passage.text`."""
    topic, found, body = text.partition("\n")
    if not found or topic.startswith("#"):
        topic, body = "", text
    return passages_of(body, topic, has_comments=False)


def passages_of(text: str, title: str = "", *, heading: str = "", has_comments: bool = True) -> list[Passage]:
    """`title` is the topic until the text gives one. `heading` stands above all of the text's own."""
    text = _COMMENT.sub(r"\g<code>", text) if has_comments else text
    passages: list[Passage] = []
    for statement in _statements(text, title, heading):
        last = passages[-1] if passages else None
        if (
            not last
            or last.topic != statement.topic
            or len(last.body) + len(statement.text) > _LONGEST_PASSAGE
        ):
            passages.append(Passage(statement.topic))
        passages[-1].statements.append(statement)
    return passages


def _statements(text: str, title: str, heading: str) -> Iterator[Statement]:
    text = text.replace("\r\n", "\n").replace("\0", "")  # `_plain` has a use of its own for NUL
    fields, text = _front_matter(text)
    headings = {0: heading}
    lead_in = ""
    unsaid: dict[str, None] = {}  # the headings and lead-ins that no statement has had
    blocks = [part for block in _blocks(text) for part in _paragraphs(*block)]
    first_heading = (_topic(lines) for kind, lines in blocks if kind == "#" and fields)
    title = fields.pop("title", title or next(first_heading, ""))
    for place, ((kind, lines), following) in enumerate(pairwise([*blocks, ("", [""])])):
        words = _plain(" ".join(lines))
        if kind.startswith("#") or (not lead_in and _is_heading(kind, words, *following)):
            level = len(kind) if kind != "text" else _LOWEST if place else 1
            # An address is no part of a topic. A heading with one is left unsaid, and so said at the end.
            headings = {at: one for at, one in headings.items() if at < level} | {level: _topic(lines)}
            lead_in, unsaid[words] = "", None
            continue
        if kind in ("table", "code"):
            sentences = list(_cells(lines)) if kind == "table" else ["\n".join(lines)]
        else:
            items = [*map(_plain, lines)] if kind == "list" else [words]
            if len(items) > 1 and max(map(len, items)) <= _SHORT_ITEM and not words.endswith("."):
                unsaid.pop(lead_in, None)
                items, lead_in = [f"{lead_in} {', '.join(items)}.".lstrip()], ""
            sentences = [sentence for item in items for sentence in _sentences(item)]
        nearest = [*dict.fromkeys(headings.values())][-2:]
        introduces = kind == "text" and words.endswith((":", "?", "؟"))
        for at, sentence in enumerate(sentences, 1):
            if introduces if at == len(sentences) else sentence.endswith(("?", "؟")):
                lead_in, unsaid[sentence] = sentence, None
                continue
            for part in _cut(sentence):
                unsaid = {one: None for one in unsaid if one not in (lead_in, *nearest)}
                yield Statement(part, ", ".join(filter(None, nearest)) or title, lead_in)
        lead_in = lead_in if introduces else ""
    yield from (Statement(part, heading or title) for words in unsaid for part in _cut(words))
    # With a capital and a stop, each is found again as a sentence of its passage.
    said = (f"{name[:1].upper()}{name[1:]}: {value.removesuffix('.')}." for name, value in fields.items())
    yield from (Statement(part, heading or title) for one in said for part in _cut(one))


def _front_matter(text: str) -> tuple[dict[str, str], str]:
    """Its fields that have a value, and the text after it. What is not YAML stays part of the text."""
    front = _FRONT_MATTER.match(text)
    with suppress(yaml.YAMLError, RecursionError):
        if front and isinstance(fields := yaml.load(front[1], yaml.BaseLoader), dict):
            values = {name: _in_words(value) for name, value in fields.items()}
            return {name: value for name, value in values.items() if value}, text[front.end() :]
    return {}, text


def _in_words(value: str | list[Any] | dict[str, Any]) -> str:
    if isinstance(value, str):
        return " ".join(value.split())
    if isinstance(value, dict):
        value = [f"{name} {_in_words(one)}" for name, one in value.items()]
    return ", ".join(filter(None, map(_in_words, value)))


def _is_heading(kind: str, words: str, next_kind: str, next_lines: list[str]) -> bool:
    """In plain text and PDFs, that is a short line that is no sentence, before text that is."""
    short = kind == "text" and len(words) <= _LONGEST_TITLE and words[-1:].isalnum() and ": " not in words
    heads = next_kind in ("list", "table") or (
        next_kind == "text" and re.search(r"[.:?。।؟۔]", next_lines[-1])
    )
    return bool(short and heads and re.search(r"[^\W\d]", words))


def _paragraphs(kind: str, lines: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Wrapped lines are of about one length, so a shorter one ends its paragraph."""
    start, width = 0, max(map(len, lines))
    full = max(_SHORTEST_WRAP, 0.6 * width)
    for end, (line, following) in enumerate(pairwise(lines if kind == "text" else []), 1):
        title = line.endswith(".") and len(following) < full and following[-1:].isalnum()
        # A narrow column has only short lines. There, a sentence goes on if its next word had no room.
        filled = len(f"{line} {following.split()[0]}") > width and line.count(" ") >= _WRAPPED_SPACES
        prose = _STOP.search(lines[-1]) and not _STOP.search(line) and ": " not in line
        goes_on = following[:1].islower() or _UNFINISHED.search(line) or (filled and prose)
        if (len(line) < full or title) and not goes_on:
            yield kind, lines[start:end]
            start = end
    yield kind, lines[start:]


def _blocks(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each block's kind (text, list, table, code, or a heading's #s), and its lines or items."""
    kind, lines, opening = "", list[str](), ""
    for line in text.split("\n"):
        fence = _FENCE.match(line)
        if kind == "code" and not (fence and fence[1].startswith(opening)):
            lines.append(line)
            continue
        line = _QUOTE.sub("", line)
        heading, item = _HEADING.match(line), _ITEM.match(line)
        if fence:
            new, opening = "" if kind == "code" else "code", fence[1]
        elif _RULE.match(line):
            kind, new = "#" * (1 + ("=" not in line)) if kind == "text" and len(lines) == 1 else kind, ""
        elif not line.strip():
            new = ""
        elif heading:
            new, line = heading[1], heading[2]
        elif line.lstrip().startswith("|"):
            new = "table"
        elif item or kind != "list":
            new, line = ("list", item[1]) if item else ("text", line.strip())
        else:
            lines[-1] += f" {line.strip()}"
            continue
        if new != kind or heading:
            yield from [(kind, lines)] if "".join(lines).strip() else []
            kind, lines = new, []
        lines += [line] if new not in ("", "code") else []
    yield from [(kind, lines)] if "".join(lines).strip() else []


def _plain(text: str) -> str:
    text = _LINK.sub(_unlinked, _without_images(text))
    # An underscore in an address is no emphasis, so it is hidden meanwhile.
    text = ADDRESS.sub(lambda address: address[0].replace("_", "\0"), text)
    return " ".join(_EMPHASIS.sub(r"\2\g<code>", text).replace("\0", "_").split())


def _topic(lines: list[str]) -> str:
    return _plain(_LINK.sub(r"\1\g<code>", _without_images(" ".join(lines))))


def _without_images(text: str) -> str:
    """Each leaves its description. They go first, since a badge is an image within a link."""
    return _LINK.sub(lambda link: link[1] if link[0].startswith("!") else link[0], text)


def _unlinked(link: re.Match[str]) -> str:
    """An address outside the documents may be the very fact that someone asks for."""
    words, outside = link["code"] or link[1], _OUTSIDE.match((link[2] or "").strip())
    return f"{words} ({outside[1]})" if outside and outside[1].rpartition("//")[2] not in words else words


def _cells(lines: list[str]) -> Iterator[str]:
    """A cell says something of its row's first cell."""
    rows = [
        [
            _plain(cell).replace(r"\|", "|")
            for cell in re.split(r"(?<!\\)\|", line.strip()[1:].removesuffix("|"))
        ]
        for line in lines
        if not _TABLE_RULE.match(line)
    ]
    if len(rows) < 2 or len(rows[0]) < 2:
        yield from (", ".join(row) for row in rows)
        return
    for first, *cells in rows[1:]:
        if not any(cells):
            yield first
        if not any(rows[0]):
            # With no header above them, only their order tells the cells apart.
            first, cells = first.removesuffix(":"), [", ".join(filter(None, cells))]
        for header, cell in zip(rows[0][1:] + [""] * len(cells), cells, strict=False):
            if cell:
                yield f"{', '.join(filter(None, [first, header]))}: {cell.removesuffix('.')}."


def _sentences(text: str) -> Iterator[str]:
    start = 0
    for end in _SENTENCE_END.finditer(text):
        if not _ABBREVIATION.search(text, max(0, end.start() - 8), end.start() + 1):
            yield text[start : end.end()].strip()
            start = end.end()
    yield from filter(None, [text[start:].strip()])


def _cut(text: str) -> Iterator[str]:
    """Parts that are short enough to be an answer. Those with no word are left out."""
    while text:
        found = (cut.match(text, 0, _LONGEST_STATEMENT) for cut in _CUTS if len(text) > _LONGEST_STATEMENT)
        end = next((one.end() for one in found if one), _LONGEST_STATEMENT)
        yield from [text[:end].strip()] if re.search(r"\w", text[:end]) else []
        text = text[end:]
