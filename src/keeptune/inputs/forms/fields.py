"""The one rule for a row's fields: what could change what is trained is understood, or the file is refused.

Inside a turn, a part or a call, any key could, so each must be known. A row's spare columns are nearly
always metadata, so there the name decides.
"""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from keeptune.inputs.forms.cells import FileFault, RowFault, flag, is_blank

_TRUTHS = {
    **dict.fromkeys(["true", "yes", "desirable", "good", "chosen", "preferred", "accepted"], True),
    **dict.fromkeys(["false", "no", "undesirable", "bad", "rejected", "nonpreferred"], False),
}
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?")

# Marks, with the value that leaves the loss on.
_SWITCHES = {
    **dict.fromkeys(["train", "trainable", "learn", "loss", "lossmask", "steplossmask"], True),
    **dict.fromkeys(["weight", "lossweight", "lossscale", "sampleweight"], True),
    "masked": False,
}
# These judge an answer. Beside a text they are its class.
_VERDICTS = {
    **dict.fromkeys(["label", "ktotag", "desirable", "isdesirable", "chosen", "preferred", "reward"], True),
    **dict.fromkeys(["correct", "iscorrect", "isgood", "issafe", "accepted", "approved", "thumbsup"], True),
    **dict.fromkeys(["undesirable", "rejected", "isrejected", "isbad", "thumbsdown"], False),
}
_MARKS = _SWITCHES | _VERDICTS
# Columns of these names can only be marks. The others may hold anything.
_ONLY_A_MARK = re.compile("ktotag|desirable|trainable|loss.|sampleweight|^is|thumbs")
_LIKE_A_MARK = re.compile(
    "train|learn|loss|mask|weight|label|reject|prefer|chosen|skip|ignor|exclu|score|rating"
)

MEDIA = re.compile(
    r"(?:input|output)?(?:image|img|picture|photo|audio|speech|sound|video)s?(?:url|path|file|bytes|base64)?s?"
)
_PLACEHOLDER = re.compile(r"<\|?(?:image|audio|video)\|?>")
NEEDS_MEDIA = "needs more than text, such as an image or a sound; remove the row"

_TOKEN_IDS = "holds token ids or their mask, which are not read. Give the text that they were made from"
_UNREAD = {
    **dict.fromkeys(["inputids", "tokenids", "completionmask", "assistantmasks"], _TOKEN_IDS),
    "segments": "holds pieces of text with marks, which are not read. Write them as the parts of turns",
    "completions": "holds several answers or steps, which are not read. Give each row one answer, or a pair",
    "toolcalls": "holds calls outside any turn. Write the row as messages, with the calls in their turn",
}
_CHOOSES_TURNS = re.compile(r"trainon\w+|\w+totrain|train(?:ing)?(?:mask|detail|turn)s?|loss(?:mask|weight)s")
_A_BETTER_ANSWER = re.compile(
    r"(?:chosen|preferred|corrected)(?:response|answer|output|completion|messages|text)"
)

# What an API or a log keeps beside a turn's words.
_BOOKKEEPING = re.compile(
    r"id|uuid|(?:message|turn|parent|user)id|index|idx|turn|time|timestamp|date|created|createdat|createtime"
    r"|model|lang|language|source|status|iserror|finishreason|stopreason|stopsequence|usage|logprobs"
    r"|annotations|citations|cachecontrol|cachepoint|signature|thoughtsignature|encryptedcontent|meta|metadata"
)


@lru_cache(maxsize=1024)
def bare_name(key: Any) -> str:
    """Tools spell one key as tool_use_id and toolUseId."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(key))).casefold()


def is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | tuple | Mapping) and not value)


def truth(value: Any) -> bool | None:
    """None for what is neither true nor false, nor 1, 0 or -1."""
    if not isinstance(value, str | int | float) or len(text := str(value).strip()) > 20:
        return None
    if _NUMBER.fullmatch(text):
        return {1.0: True, 0.0: False, -1.0: False}.get(float(text))
    return _TRUTHS.get(bare_name(text))


class Fields:
    """An object inside a row. Its reader takes the keys that it knows, and `finish` refuses the rest."""

    def __init__(self, given: Mapping[Any, Any], what: str, ignored: frozenset[str]) -> None:
        self.what, self.ignored = what, ignored
        self._left: dict[str, tuple[Any, Any]] = {}
        for key, value in given.items():
            if value is None or (name := bare_name(key)) in ignored:
                continue
            if name in self._left:
                raise RowFault(f"{what} has both {self._left[name][0]!r} and {key!r}; keep one of the two")
            self._left[name] = key, value

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def names(self) -> list[str]:
        return list(self._left)

    def within(self, given: Any) -> "Fields":
        if not isinstance(given, Mapping):
            raise RowFault(f"{self.what} has something else where an object belongs; correct it")
        return Fields(given, self.what, self.ignored)

    def take(self, *names: str) -> Any:
        """The value under any of these spellings. A second one that differs is left for `finish`."""
        present = [name for name in dict.fromkeys(names) if name in self._left]
        if not present:
            return None
        values = [self._left[name][1] for name in present]
        value = next((value for value in values if not is_empty(value)), values[0])
        for name, other in zip(present, values, strict=True):
            if other == value:
                del self._left[name]
        return value

    def trained(self, default: bool | None) -> bool | None:
        """What its marks say. Where they disagree, the one that switches the loss off wins."""
        marks = [(_MARKS[name], *self._left.pop(name)) for name in self.names() if name in _MARKS]
        said = [
            _switch(key, value, f" in {self.what}") == on for on, key, value in marks if not is_blank(value)
        ]
        return all(said) if said else default

    def finish(self) -> None:
        for name, (key, value) in self._left.items():
            if is_empty(value) or _BOOKKEEPING.fullmatch(name):
                continue
            if MEDIA.fullmatch(name):
                raise RowFault(f"{self.what} {NEEDS_MEDIA}")
            # Passing over a mark would train on what it switches off, so that is not suggested.
            cure = (
                'Write "train": false on what must not be learned, and remove it'
                if _LIKE_A_MARK.search(name) or truth(value) is not None
                else f"If it does not, add {flag('ignore', str(key))}"
            )
            raise FileFault(
                f"{self.what} has {str(key)[:60]!r}, which is not understood and could change what is "
                f"trained. {cure}"
            )


def _switch(key: Any, value: Any, where: str = "") -> bool:
    if (said := truth(value)) is None:
        raise FileFault(
            f"{str(key)[:60]!r}{where} is neither true nor false, nor 1 or 0, and loss is only on or off. "
            "Give it one of those or, if it is not about training, another name"
        )
    return said


@lru_cache(maxsize=1024)
def may_matter(column: Any) -> bool:
    name = bare_name(column)
    patterns = MEDIA, _CHOOSES_TURNS, _A_BETTER_ANSWER
    return name in _MARKS or name in _UNREAD or any(pattern.fullmatch(name) for pattern in patterns)


def refuse_unread(column: Any, value: Any) -> None:
    name = bare_name(column)
    if isinstance(value, str):
        # A table holds a list as text. Anything else under such a name is metadata, such as a count.
        value = value if value.lstrip().startswith(("[", "{")) and value.strip() not in ("[]", "{}") else None
    if name in _UNREAD and isinstance(value, str | list | tuple | Mapping) and value:
        raise FileFault(f"{str(column)[:60]!r} {_UNREAD[name]}")


def screen(spare: Mapping[Any, Any], text: str | None) -> None:
    """Act on the columns that have no role. `text` is the row's, if it has no answer for them to judge."""
    for column, value in spare.items():
        refuse_unread(column, value)
    for column, value in spare.items():
        name, shown = bare_name(column), repr(str(column)[:60])
        if is_empty(value) or (isinstance(value, str) and value.strip() == "[]"):
            continue
        if name in (_MARKS if text is None else _SWITCHES):
            _obey(column, value)
        elif (
            MEDIA.fullmatch(name)
            and truth(value) is not False
            and (text is None or _PLACEHOLDER.search(text))
        ):
            raise RowFault(f"by its {shown}, it {NEEDS_MEDIA}")
        elif _CHOOSES_TURNS.fullmatch(name):
            raise FileFault(
                f"{shown} chooses what is trained, in a way that is not understood. "
                'Write "train": false on the turns that must not be learned, and remove it'
            )
        elif _A_BETTER_ANSWER.fullmatch(name) and text is None:
            raise FileFault(f"{shown} looks like a better answer than the one in use. Keep one of the two")


def _obey(column: Any, value: Any) -> None:
    name = bare_name(column)
    if isinstance(value, str) and truth(value) is None and not _NUMBER.fullmatch(value.strip()):
        if name == "label" or not (_ONLY_A_MARK.search(name) or value.lstrip().startswith("[")):
            return  # words, such as a topic under `label` or "2 kg" under `weight`
    elif name == "label" and isinstance(value, list | tuple) and all(truth(item) is None for item in value):
        return
    if _switch(column, value) != _MARKS[name]:
        raise RowFault(
            f"its {str(column)[:60]!r} marks it as not to be learned; if it means something else, rename it"
        )
