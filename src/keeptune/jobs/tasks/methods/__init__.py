"""The methods for classification tasks in sequence, and their registry.

`tasks run` finds a finished run by the repr of its method's settings, so those classes keep their names.
"""

from typing import Any, get_args

from keeptune.errors import InputError
from keeptune.jobs.tasks.methods.base import Joint, Naive
from keeptune.jobs.tasks.methods.ctr import CTR
from keeptune.jobs.tasks.methods.masks import BCL, CAT, HAT, PaperCTR, StrictCTR
from keeptune.jobs.tasks.methods.merged import Chained, Merged, Separate
from keeptune.jobs.tasks.methods.penalties import EWC, L2, OWM, UCL
from keeptune.jobs.tasks.methods.rehearsal import AGEM, DER, Lamol, Replay
from keeptune.jobs.tasks.records import Mode, Routing
from keeptune.setup.settings import Config, configured

_CTR_AND_KIN = Merged, CTR, StrictCTR, BCL, HAT, CAT
_BASELINES = Chained, Separate, Naive, Joint, L2, EWC, Replay, DER, AGEM, OWM, UCL, Lamol
TASK_METHODS: dict[str, Any] = {method.name: method for method in (*_CTR_AND_KIN, *_BASELINES)}
DEFAULT_METHOD = CTR.name


def make_method(spec: str, tables: dict[str, dict[str, Any]], config: Config) -> tuple[Any, Mode]:
    """`spec` is a method's name, and perhaps what it trains, as in ewc@frozen."""
    name, _, mode = spec.partition("@")
    if name not in TASK_METHODS:
        raise InputError(f"There is no method {name!r} for tasks. Choose from: {', '.join(TASK_METHODS)}.")
    offered = TASK_METHODS[name].encoders
    chosen = next((one for one in offered if mode in ("", one)), None)
    if chosen is None:
        raise InputError(f"There is no {spec}. Choose from: {', '.join(f'{name}@{one}' for one in offered)}.")
    table = tables.get(name, {})
    return configured(_form_of_ctr(table) if name == CTR.name else TASK_METHODS[name], table, config), chosen


def _form_of_ctr(table: dict[str, Any]) -> type[CTR | PaperCTR]:
    """Without `routing`, a setting that only the paper's form has asks for that form."""
    routing = table.get(
        "routing", "transfer" if table.keys() & PaperCTR.Settings.model_fields else "measured"
    )
    if routing not in (known := ("measured", *get_args(Routing))):
        raise InputError(f"methods.ctr.routing cannot be {routing!r}. Choose from: {', '.join(known)}.")
    return CTR if routing == "measured" else PaperCTR


def method_label(method: Any, mode: Mode) -> str:
    return method.name if mode == method.encoders[0] else f"{method.name}@{mode}"
