"""The methods for classification tasks in sequence."""

from typing import Any

from keeptune.errors import InputError
from keeptune.jobs.tasks.methods.base import Joint, Naive
from keeptune.jobs.tasks.methods.cat import CAT
from keeptune.jobs.tasks.methods.ctr import BCL, CTR, StrictCTR
from keeptune.jobs.tasks.methods.hat import HAT
from keeptune.jobs.tasks.methods.lamol import Lamol
from keeptune.jobs.tasks.methods.merged import Merged
from keeptune.jobs.tasks.methods.owm import OWM
from keeptune.jobs.tasks.methods.penalties import EWC, L2
from keeptune.jobs.tasks.methods.rehearsal import AGEM, DER, Replay
from keeptune.jobs.tasks.methods.separate import Chained, Separate
from keeptune.jobs.tasks.methods.ucl import UCL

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
