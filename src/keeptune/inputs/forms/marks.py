"""The names and the words with which tools and people say that something is not to be learned."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

from keeptune.inputs.forms.cells import FileFault

NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?")
# Spreadsheets write true and false in their own language.
_TRUE = "true yes y on wahr vrai verdadero verdadeiro vero waar"
_FALSE = "false no n off falsch faux falso onwaar"
_PRAISE = "desirable good chosen preferred accepted approved correct thumbsup"
_BLAME = "undesirable bad rejected nonpreferred incorrect wrong thumbsdown"
_TRUTHS = dict.fromkeys(f"{_TRUE} {_PRAISE}".split(), True) | dict.fromkeys(
    f"{_FALSE} {_BLAME}".split(), False
)


def _marks(on: str, off: str) -> dict[str, bool]:
    """Each name, also after "is", with the value that leaves the loss on."""
    named = dict.fromkeys(on.split(), True) | dict.fromkeys(off.split(), False)
    return named | {f"is{name}": value for name, value in named.items()}


SWITCHES = _marks(
    "train trainable learn loss lossmask steplossmask weight lossweight lossscale sampleweight", "masked"
)
# These judge an answer. Beside a text they are its class.
MARKS = SWITCHES | _marks(f"label labels ktotag reward {_PRAISE}", _BLAME) | {"issafe": True}


@lru_cache(maxsize=1024)
def bare_name(key: Any) -> str:
    """Tools spell one key as tool_use_id and toolUseId."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(key))).casefold()


def truth(value: Any) -> bool | None:
    """None for what is neither true nor false, nor 1, 0 or -1."""
    if not isinstance(value, str | int | float) or len(text := str(value).strip()) > 20:
        return None
    if NUMBER.fullmatch(text):
        return {1.0: True, 0.0: False, -1.0: False}.get(float(text))
    return _TRUTHS.get(bare_name(text))


def leaves_loss_on(key: Any, value: Any, where: str = "") -> bool:
    if (said := truth(value)) is None:
        raise FileFault(
            f"{str(key)[:60]!r}{where} is neither true nor false, nor 1 or 0, and loss is only on or off. "
            "Give it one of those or, if it is not about training, the role ignore with --column"
        )
    return said == MARKS[bare_name(key)]


def blames(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 20 and bare_name(value) in _BLAME.split()


def not_understood(what: str) -> FileFault:
    """Passing over a mark would train on what it switches off, so no flag is given ready to paste."""
    return FileFault(
        f"{what}, which is not understood and could change what is trained. If it marks what must not be "
        'learned, write "train": false there in its place. If not, give it the role ignore with --column'
    )
