"""Any key in a turn, a part or a call could change what is trained. It is known, or the file is refused."""

import re
from collections.abc import Mapping
from typing import Any

from keeptune.inputs.forms import marks
from keeptune.inputs.forms.cells import FileFault, RowFault, flag, is_blank
from keeptune.inputs.forms.marks import bare_name, truth

MEDIA = re.compile(
    r"(?:input|output)?(?:image|img|picture|photo|audio|speech|sound|wav|video)s?"
    r"(?:ur[il]|ref|path|file|filename|bytes|base64|[0-9])?s?|media(?:ur[il]|path|file)?s?"
)
NEEDS_MEDIA = "needs more than text, such as an image or a sound; remove the row"

_LIKE_A_MARK = re.compile(
    "train|learn|loss|mask|weight|label|reject|prefer|chosen|skip|ignor|exclu|score|rating"
)
# What an API, a log or a well-known data set keeps beside a turn's words.
_BOOKKEEPING = re.compile(
    r"id|uuid|(?:message|turn|parent|user)id|index|idx|turn|time|timestamp|date|created|createdat|createtime"
    r"|model|lang|language|source|status|iserror|finishreason|stopreason|stopsequence|usage|logprobs"
    r"|annotations|citations|cachecontrol|cachepoint|signature|thoughtsignature|encryptedcontent|meta|metadata"
    r"|caller|prefix|ipython|eot|markdown"
)


def is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | tuple | Mapping) and not value)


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
        given = [self._left.pop(name) for name in self.names() if name in marks.MARKS]
        said = [marks.leaves_loss_on(*mark, f" in {self.what}") for mark in given if not is_blank(mark[1])]
        return all(said) if said else default

    def finish(self) -> None:
        for name, (key, value) in self._left.items():
            if is_empty(value) or (_BOOKKEEPING.fullmatch(name) and not marks.blames(value)):
                continue
            if MEDIA.fullmatch(name):
                raise RowFault(f"{self.what} {NEEDS_MEDIA}")
            found = f"{self.what} has {str(key)[:60]!r}"
            if _LIKE_A_MARK.search(name) or truth(value) is not None:
                raise marks.not_understood(found)
            raise FileFault(
                f"{found}, which is not understood and could change what is trained. "
                f"If it does not, add {flag('ignore', str(key))}"
            )
