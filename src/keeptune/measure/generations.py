"""A few greedy continuations, for a person to read beside the figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keeptune import progress
from keeptune.inputs.encode import Encoder
from keeptune.measure.probes import Probe
from keeptune.models.generate import generate
from keeptune.models.objectives import Objective
from keeptune.runs.records import BUILTIN_PREFIX, Generation

_NEW_TOKENS = 40
_OPENING_TOKENS = 10
_MOST_PROMPTS = 5
_BUILTIN_SHOWN = {BUILTIN_PREFIX + name for name in ("prose", "code", "instructions")}


@dataclass(frozen=True)
class Prompt:
    probe: str
    ids: list[int]


def choose_prompts(probes: Sequence[Probe], context_length: int) -> list[Prompt]:
    prompts = []
    for probe in probes:
        if probe.private or (probe.builtin and probe.name not in _BUILTIN_SHOWN):
            continue
        openings = []
        for item in probe.items[:8]:
            tokens = item.parts[0]
            end = tokens.trained.index(True) if item.has_answer else min(_OPENING_TOKENS, len(tokens) // 2)
            if end + _NEW_TOKENS <= context_length:
                openings.append(tokens.ids[:end])
        prompts += [
            Prompt(probe.name, ids) for ids in sorted(openings, key=len)[: 1 + (probe.role == "learn")]
        ]
    return prompts[: _MOST_PROMPTS - 2] + prompts[_MOST_PROMPTS - 2 :][-2:]


def continue_prompts(model: Any, objective: Objective, encoder: Encoder, prompts: list[Prompt]) -> list[str]:
    if not prompts:
        return []
    ids = [prompt.ids for prompt in prompts]
    with progress.bar("Generating examples", len(ids)) as advance:
        outputs = generate(model, objective, ids, _NEW_TOKENS, stop=encoder.control, advance=advance)
    return [
        encoder.decode(prompt + new)[len(encoder.decode(prompt)) :]
        for prompt, new in zip(ids, outputs, strict=True)
    ]


def pair_generations(
    prompts: list[Prompt], before: list[str], after: list[str], encoder: Encoder
) -> list[Generation]:
    return [
        Generation(probe=prompt.probe, prompt=encoder.decode(prompt.ids), before=old, after=new)
        for prompt, old, new in zip(prompts, before, after, strict=True)
    ]
