"""A row's columns that have no role. They are nearly always metadata, so their names decide which matter."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from keeptune.inputs.forms import marks
from keeptune.inputs.forms.cells import FileFault, RowFault
from keeptune.inputs.forms.fields import MEDIA, NEEDS_MEDIA, is_empty
from keeptune.inputs.forms.marks import MARKS, SWITCHES, bare_name, truth

_TOKEN_IDS = "holds token ids or their mask, which are not read. Give the text that they were made from"
_UNREAD = {
    **dict.fromkeys(["inputids", "tokenids", "completionmask", "assistantmasks"], _TOKEN_IDS),
    "segments": "holds pieces of text with marks, which are not read. Write them as the parts of turns",
    "completions": "holds several answers or steps, which are not read. Give each row one answer, or a pair",
    "toolcalls": "holds calls outside any turn. Write the row as messages, with the calls in their turn",
}
_CHOOSES_TURNS = re.compile(r"trainon\w+|\w+totrain|train(?:ing)?(?:mask|detail|turn)s?|loss(?:mask|weight)s")
_BETTER = "(?:chosen|preferred|corrected|revised|edited|improved)"
_ANSWER = "(?:response|answer|output|completion|messages|text)"
_A_BETTER_ANSWER = re.compile(f"{_BETTER}{_ANSWER}|{_ANSWER}{_BETTER}")
# Columns of these names can only be marks. The others may hold anything.
_ONLY_A_MARK = re.compile("ktotag|desirable|trainable|loss.|sampleweight|^is|thumbs")
_ABOUT_TRAINING = re.compile(
    "train(ed|ing)?|learn|loss|mask|weights|skip(ped)?|ignored?|excluded?|discard(ed)?"
)
_OPINION = re.compile("feedback|rating|verdict|review|quality|vote|judge?ment")
_PLACEHOLDER = re.compile(r"<\|?(?:image|audio|video)\|?>")
# A path, an address, or the data itself. A video's title and the words of a speech are none of these.
_POINTS_AT_MEDIA = re.compile(r"""\.\w{2,4}\s*\Z|\A(?:[\[{]|\S*[/\\]|\S{40})""")


@lru_cache(maxsize=1024)
def may_matter(column: Any) -> bool:
    name = bare_name(column)
    known = name in MARKS or name in _UNREAD or _is_like_a_mark(column) or _OPINION.search(name)
    patterns = MEDIA, _CHOOSES_TURNS, _A_BETTER_ANSWER
    return bool(known) or any(pattern.fullmatch(name) for pattern in patterns)


def refuse_unread(column: Any, value: Any) -> None:
    name = bare_name(column)
    if isinstance(value, str):
        # A table holds a list as text. Anything else under such a name is metadata, such as a count.
        value = value if value.lstrip().startswith(("[", "{")) and value.strip() not in ("[]", "{}") else None
    if name in _UNREAD and isinstance(value, str | list | tuple | Mapping) and value:
        raise FileFault(f"{str(column)[:60]!r} {_UNREAD[name]}")


def screen(spare: Mapping[Any, Any], text: str | None) -> None:
    """Act on these columns. `text` is the row's, if it has no answer for them to judge."""
    for column, value in spare.items():
        refuse_unread(column, value)
    for column, value in spare.items():
        name, shown = bare_name(column), repr(str(column)[:60])
        if is_empty(value) or (isinstance(value, str) and value.strip() == "[]"):
            continue
        if name in (MARKS if text is None else SWITCHES):
            _obey(column, value)
        elif MEDIA.fullmatch(name) and _is_media(value) and (text is None or _PLACEHOLDER.search(text)):
            raise RowFault(f"by its {shown}, it {NEEDS_MEDIA}")
        elif _CHOOSES_TURNS.fullmatch(name) or (_is_like_a_mark(column) and _is_a_switch(value)):
            raise marks.not_understood(f"the row has {shown}")
        elif text is None and _OPINION.search(name) and marks.blames(value):
            # It may judge the answer, or what the row is about.
            raise marks.not_understood(f"the row has {value.strip()!r} under {shown}")
        elif text is None and _A_BETTER_ANSWER.fullmatch(name):
            raise FileFault(f"{shown} looks like a better answer than the one in use. Keep one of the two")


def _is_like_a_mark(column: Any) -> bool:
    """Whether a word of its name speaks of training, as in use_for_training and doNotTrain."""
    words = re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", str(column))
    return any(_ABOUT_TRAINING.fullmatch(word.casefold()) for word in words)


def _is_media(value: Any) -> bool:
    if isinstance(value, str) and truth(value) is None and not value.isdigit():
        return bool(_POINTS_AT_MEDIA.search(value.strip()))
    return truth(value) is not False


def _items(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        return value.strip(" []").split(",")
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_a_switch(value: Any) -> bool:
    """One, or one for each turn."""
    return all(truth(item) is not None for item in _items(value))


def _obey(column: Any, value: Any) -> None:
    name = bare_name(column)
    is_number = isinstance(value, str) and marks.NUMBER.fullmatch(value.strip())
    if isinstance(value, str | list | tuple) and not is_number and not _is_a_switch(value):
        is_list = _items(value) != [value]
        if name in ("label", "labels") or not (is_list or _ONLY_A_MARK.search(name)):
            return  # words, such as a topic under `label` or "2 kg" under `weight`
    if not marks.leaves_loss_on(column, value):
        raise RowFault(
            f"its {str(column)[:60]!r} marks it as not to be learned; if it means something else, give that "
            "column the role ignore with --column"
        )
