"""The methods for classification tasks in sequence."""

from typing import Any

from keeptune.errors import InputError
from keeptune.methods.tasks.base import Joint, Naive
from keeptune.methods.tasks.cat import CAT
from keeptune.methods.tasks.ctr import BCL, CTR, StrictCTR
from keeptune.methods.tasks.hat import HAT
from keeptune.methods.tasks.lamol import Lamol
from keeptune.methods.tasks.merged import Merged
from keeptune.methods.tasks.owm import OWM
from keeptune.methods.tasks.penalties import EWC, L2
from keeptune.methods.tasks.rehearsal import AGEM, DER, Replay
from keeptune.methods.tasks.separate import Chained, Separate
from keeptune.methods.tasks.ucl import UCL

TASK_METHODS: dict[str, Any] = {
    method.name: method
    for method in (
        Merged,
        CTR,
        StrictCTR,
        BCL,
        HAT,
        CAT,
        Chained,
        Separate,
        Naive,
        Joint,
        L2,
        EWC,
        Replay,
        DER,
        AGEM,
        OWM,
        UCL,
        Lamol,
    )
}


def find_task_method(name: str) -> Any:
    if name not in TASK_METHODS:
        raise InputError(f"There is no method {name!r} for tasks. Choose from: {', '.join(TASK_METHODS)}.")
    return TASK_METHODS[name]
