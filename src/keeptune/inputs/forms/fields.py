"""Keys and columns that could change what is trained, such as a marker that switches the loss off.

Inside a turn, every key is either known or the file is refused. A row's columns that have no role are nearly
always metadata, so their names decide which of them are checked.
"""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from keeptune.inputs.forms.cells import FileFault, RowFault, flag, is_blank

_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?")
# Spreadsheets write true and false in their own language.
_TRUE = "true yes y on wahr vrai verdadero verdadeiro vero waar"
_FALSE = "false no n off falsch faux falso onwaar"
_POSITIVE = "desirable good chosen preferred accepted approved correct thumbsup"
_NEGATIVE = "undesirable bad rejected nonpreferred incorrect wrong thumbsdown"
_TRUTHS = dict.fromkeys(f"{_TRUE} {_POSITIVE}".split(), True)
_TRUTHS |= dict.fromkeys(f"{_FALSE} {_NEGATIVE}".split(), False)

MEDIA = re.compile(
    r"(?:input|output)?(?:image|img|picture|photo|audio|speech|sound|wav|video)s?"
    r"(?:ur[il]|ref|path|file|filename|bytes|base64|[0-9])?s?|media(?:ur[il]|path|file)?s?"
)
NEEDS_MEDIA = "needs more than text, such as an image or a sound; remove the row"

_LIKE_A_MARKER = re.compile(
    "train|learn|loss|mask|weight|label|reject|prefer|chosen|skip|ignor|exclu|score|rating"
)
# What an API, a log or a well-known data set keeps beside a turn's words.
_BOOKKEEPING = re.compile(
    r"id|uuid|(?:message|turn|parent|user)id|index|idx|turn|time|timestamp|date|created|createdat|createtime"
    r"|model|lang|language|source|status|iserror|finishreason|stopreason|stopsequence|usage|logprobs"
    r"|annotations|citations|cachecontrol|cachepoint|signature|thoughtsignature|encryptedcontent|meta|metadata"
    r"|caller|prefix|ipython|eot|markdown"
)

_TOKEN_IDS = "holds token ids or their mask, which are not read. Give the text that they were made from"
_UNSUPPORTED = {
    **dict.fromkeys(["inputids", "tokenids", "completionmask", "assistantmasks"], _TOKEN_IDS),
    "segments": "holds pieces of text with marks, which are not read. Write them as the parts of turns",
    "completions": "holds several answers or steps, which are not read. Give each row one answer, or a pair",
    "toolcalls": "holds calls outside any turn. Write the row as messages, with the calls in their turn",
}
_CHOOSES_TURNS = re.compile(r"trainon\w+|\w+totrain|train(?:ing)?(?:mask|detail|turn)s?|loss(?:mask|weight)s")
_BETTER = "(?:chosen|preferred|corrected|revised|edited|improved)"
_ANSWER = "(?:response|answer|output|completion|messages|text)"
_A_BETTER_ANSWER = re.compile(f"{_BETTER}{_ANSWER}|{_ANSWER}{_BETTER}")
# Columns with these names can only be loss markers. The others may hold anything.
_ONLY_A_MARKER = re.compile("ktotag|desirable|trainable|loss.|sampleweight|^is|thumbs")
_ABOUT_TRAINING = re.compile(
    "train(ed|ing)?|learn|loss|mask|weights|skip(ped)?|ignored?|excluded?|discard(ed)?"
)
_OPINION = re.compile("feedback|rating|verdict|review|quality|vote|judge?ment")
_PLACEHOLDER = re.compile(r"<\|?(?:image|audio|video)\|?>")
# A path, an address, or the data itself. A video's title and the words of a speech are none of these.
_POINTS_AT_MEDIA = re.compile(r"""\.\w{2,4}\s*\Z|\A(?:[\[{]|\S*[/\\]|\S{40})""")


def _markers(on: str, off: str) -> dict[str, bool]:
    """Each marker's name, also with "is" before it, and the value that leaves the loss on."""
    named = dict.fromkeys(on.split(), True) | dict.fromkeys(off.split(), False)
    return named | {f"is{name}": value for name, value in named.items()}


_SWITCHES = _markers(
    "train trainable learn loss lossmask steplossmask weight lossweight lossscale sampleweight", "masked"
)
# The added ones judge an answer. Beside a plain text, they are its class label.
LOSS_MARKERS = _SWITCHES | _markers(f"label labels ktotag reward {_POSITIVE}", _NEGATIVE) | {"issafe": True}


@lru_cache(maxsize=1024)
def bare_name(key: Any) -> str:
    """A key without case or punctuation, since tools spell one key as tool_use_id and toolUseId."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(key))).casefold()


def as_bool(value: Any) -> bool | None:
    """None for what is neither true nor false, nor 1, 0 or -1."""
    if not isinstance(value, str | int | float) or len(text := str(value).strip()) > 20:
        return None
    if _NUMBER.fullmatch(text):
        return {1.0: True, 0.0: False, -1.0: False}.get(float(text))
    return _TRUTHS.get(bare_name(text))


def _leaves_loss_on(key: Any, value: Any, where: str = "") -> bool:
    if (said := as_bool(value)) is None:
        raise FileFault(
            f"{str(key)[:60]!r}{where} is neither true nor false, nor 1 or 0, and loss is only on or off. "
            "Give it one of those or, if it is not about training, the role ignore with --column"
        )
    return said == LOSS_MARKERS[bare_name(key)]


def _is_negative(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 20 and bare_name(value) in _NEGATIVE.split()


def _not_understood(what: str) -> FileFault:
    """Ignoring a marker would train on what it switches off, so this offers no flag ready to paste."""
    return FileFault(
        f"{what}, which is not understood and could change what is trained. If it marks what must not be "
        'learned, write "train": false there in its place. If not, give it the role ignore with --column'
    )


def is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | tuple | Mapping) and not value)


class Fields:
    """An object inside a row. The caller takes the keys that it knows, and `finish` refuses the rest."""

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
        """What the object's loss markers say. If they disagree, the loss is off."""
        given = [self._left.pop(name) for name in self.names() if name in LOSS_MARKERS]
        said = [_leaves_loss_on(*mark, f" in {self.what}") for mark in given if not is_blank(mark[1])]
        return all(said) if said else default

    def finish(self) -> None:
        for name, (key, value) in self._left.items():
            if is_empty(value) or (_BOOKKEEPING.fullmatch(name) and not _is_negative(value)):
                continue
            if MEDIA.fullmatch(name):
                raise RowFault(f"{self.what} {NEEDS_MEDIA}")
            found = f"{self.what} has {str(key)[:60]!r}"
            if _LIKE_A_MARKER.search(name) or as_bool(value) is not None:
                raise _not_understood(found)
            raise FileFault(
                f"{found}, which is not understood and could change what is trained. "
                f"If it does not, add {flag('ignore', str(key))}"
            )


@lru_cache(maxsize=1024)
def may_affect_loss(column: Any) -> bool:
    name = bare_name(column)
    known = name in LOSS_MARKERS or name in _UNSUPPORTED or _is_like_a_marker(column) or _OPINION.search(name)
    patterns = MEDIA, _CHOOSES_TURNS, _A_BETTER_ANSWER
    return bool(known) or any(pattern.fullmatch(name) for pattern in patterns)


def refuse_unsupported(column: Any, value: Any) -> None:
    name = bare_name(column)
    if isinstance(value, str):
        # A table holds a list as text. Anything else under such a name is metadata, such as a count.
        value = value if value.lstrip().startswith(("[", "{")) and value.strip() not in ("[]", "{}") else None
    if name in _UNSUPPORTED and isinstance(value, str | list | tuple | Mapping) and value:
        raise FileFault(f"{str(column)[:60]!r} {_UNSUPPORTED[name]}")


def check_extra_columns(extra_columns: Mapping[Any, Any], text: str | None) -> None:
    """Apply or refuse the columns that have no role. `text` is the row's text if it has no answer."""
    for column, value in extra_columns.items():
        refuse_unsupported(column, value)
    for column, value in extra_columns.items():
        name, shown = bare_name(column), repr(str(column)[:60])
        if is_empty(value) or (isinstance(value, str) and value.strip() == "[]"):
            continue
        if name in (LOSS_MARKERS if text is None else _SWITCHES):
            _apply_marker(column, value)
        elif MEDIA.fullmatch(name) and _is_media(value) and (text is None or _PLACEHOLDER.search(text)):
            raise RowFault(f"by its {shown}, it {NEEDS_MEDIA}")
        elif _CHOOSES_TURNS.fullmatch(name) or (_is_like_a_marker(column) and _is_a_switch(value)):
            raise _not_understood(f"the row has {shown}")
        elif text is None and _OPINION.search(name) and _is_negative(value):
            # It may judge the answer, or what the row is about.
            raise _not_understood(f"the row has {value.strip()!r} under {shown}")
        elif text is None and _A_BETTER_ANSWER.fullmatch(name):
            raise FileFault(f"{shown} looks like a better answer than the one in use. Keep one of the two")


def _is_like_a_marker(column: Any) -> bool:
    """Whether a word of its name speaks of training, as in use_for_training and doNotTrain."""
    words = re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", str(column))
    return any(_ABOUT_TRAINING.fullmatch(word.casefold()) for word in words)


def _is_media(value: Any) -> bool:
    if isinstance(value, str) and as_bool(value) is None and not value.isdigit():
        return bool(_POINTS_AT_MEDIA.search(value.strip()))
    return as_bool(value) is not False


def _items(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        return value.strip(" []").split(",")
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_a_switch(value: Any) -> bool:
    """Whether this is a truth value, or a list with one for each turn."""
    return all(as_bool(item) is not None for item in _items(value))


def _apply_marker(column: Any, value: Any) -> None:
    name = bare_name(column)
    is_number = isinstance(value, str) and _NUMBER.fullmatch(value.strip())
    if isinstance(value, str | list | tuple) and not is_number and not _is_a_switch(value):
        is_list = _items(value) != [value]
        if name in ("label", "labels") or not (is_list or _ONLY_A_MARKER.search(name)):
            return  # words, such as a topic under `label` or "2 kg" under `weight`
    if not _leaves_loss_on(column, value):
        raise RowFault(
            f"its {str(column)[:60]!r} marks it as not to be learned; if it means something else, give that "
            "column the role ignore with --column"
        )
