"""The methods, and the registry that finds them."""

from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from itertools import permutations

from keeptune.errors import InputError, first_line
from keeptune.methods.anchor import Anchor
from keeptune.methods.durable import Durable
from keeptune.methods.k_adapter import KAdapter
from keeptune.methods.link import Link
from keeptune.methods.osf import OSF
from keeptune.methods.penalties import EWC, L2SP
from keeptune.methods.recadam import RecAdam
from keeptune.methods.regularisers import SAM, Dropout
from keeptune.methods.rehearsal import MixReview, Rehearsal
from keeptune.methods.relora import ReLoRA
from keeptune.methods.rho1 import Rho1
from keeptune.methods.skipping import SkipUnforgettable
from keeptune.methods.train_attention import TrainAttention
from keeptune.methods.weight_averaging import LiNeS, WeightAveraging
from keeptune.methods.weighting import EAFT, Flow
from keeptune.train.method import BATCH_HOOKS, Method

ENTRY_POINT_GROUP = "keeptune.methods"


class Plain(Method):
    """Ordinary fine-tuning with no protection: the baseline of every other method."""

    name = "plain"
    shardable = True
    exempt = frozenset({"zero strength", "some strength"})


_BUILT_IN: dict[str, type[Method]] = {
    method.name: method
    for method in (
        Anchor,
        Dropout,
        Durable,
        EAFT,
        EWC,
        Flow,
        KAdapter,
        L2SP,
        LiNeS,
        Link,
        MixReview,
        OSF,
        Plain,
        RecAdam,
        Rehearsal,
        ReLoRA,
        Rho1,
        SAM,
        SkipUnforgettable,
        TrainAttention,
        WeightAveraging,
    )
}


def method_names() -> list[str]:
    return sorted({*_BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names})


def find_method(name: str) -> type[Method]:
    """Another package's code is imported only when its method is asked for."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            method = entry.load()
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"The method {name} cannot be imported: {first_line(error)}. Reinstall it."
            ) from error
        if not (
            isinstance(method, type) and issubclass(method, Method) and getattr(method, "name", "") == name
        ):
            raise InputError(f"{entry.value} must be a subclass of keeptune.Method whose name is {name!r}.")
        return method
    raise InputError(f"There is no method {name!r}. Choose from: {', '.join(method_names())}.")


def batch_hooks(kind: type[Method]) -> list[str]:
    return [hook for hook in BATCH_HOOKS if getattr(kind, hook) is not getattr(Method, hook)]


def takes_pairs(kind: type[Method]) -> bool:
    return kind.takes_pairs and not batch_hooks(kind)


def check_stack(
    names: Sequence[str], own: Mapping[str, type[Method]] | None = None
) -> Mapping[str, type[Method]]:
    """`own` are methods that only the calling job offers."""
    methods = {name: (own or {}).get(name) or find_method(name) for name in names}
    for first, second in permutations(names, 2):
        if first == second:
            raise InputError(f"--method {first} is given twice. Give it once.")
        if first == Plain.name or second in methods[first].conflicts:
            raise InputError(f"The methods {first} and {second} cannot stack. Choose one of them.")
    return dict(sorted(methods.items(), key=lambda entry: not entry[1].goes_first))
