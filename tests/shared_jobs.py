"""Jobs for test_processes.py. It runs them in its own process, and has torchrun run this file with two."""

import gc
import json
import os
import signal
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import tiny
import torch
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import keeptune
from keeptune.measure.rules import builtin_cases
from keeptune.methods import find_method, method_names
from keeptune.processes import launched_index

# Five rows of very different lengths: the processes get unequal shares, and the last batch has one row.
ROWS = [{"prompt": f"q{row}", "completion": "x;" * [1, 2, 9, 20][row % 4]} for row in range(11)]
RUN = {"steps": 3, "batch_size": 5, "max_length": 64, "lr": 1e-3}
SETTINGS = {"anchor": {"min_tokens": 64, "directions": 0}, "relora": {"cycles": 2}, "ewc": {"tokens": 64}}
SETTINGS["durable"] = {"directions": 0, "ahead": 1.0}
KILLED = RUN | {"steps": 7, "lora": 0, "probe_tokens": 0, "checkpoint_every": 2}


def tune(inputs, out, fsdp, method="anchor", model="base", settings=SETTINGS, precision=None, **options):
    methods = method.split("+")
    own = settings | {"train-attention": {"scorer": inputs["scorer"]}}
    config = {"methods": {name: own.get(name, {}) for name in methods}, "micro_batch_tokens": 60}
    given = RUN | {"lora": 0, "probe_tokens": 0} | options
    keeptune.tune(
        inputs[model],
        ROWS,
        out,
        method=methods,
        fsdp=fsdp,
        config=config | {"max_grad_norm": 0, "precision": precision},
        **given,
    )


def measured(inputs, out, fsdp):
    keep = [inputs["old"], inputs["quiz"]]
    options = {"eval_keep": keep, "eval_learn": inputs["new"], "probe_tokens": 200, "budget": "1%"}
    tune(inputs, out, fsdp, settings={"anchor": {"min_tokens": 512}}, **options)


def chat(inputs, out, fsdp):
    """With the anchor's answers, steering by behaviour, a trial of the learning rate, and shrinkage."""
    few = mock.patch("keeptune.measure.behaviour.builtin_cases", lambda: builtin_cases()[::8])
    with few, mock.patch("keeptune.methods.anchor._SURE", 1e9):
        tune(inputs, out, fsdp, model="chat", lr=None, budget="50%", probe_tokens=100)


def preferences(inputs, out, fsdp, lora=0):
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "y;y;"} for row in ROWS]
    config = {"methods": {"anchor": SETTINGS["anchor"]}, "micro_batch_tokens": 60, "max_grad_norm": 0}
    options = RUN | {"lora": lora, "lr": None, "sft_weight": 0.1, "probe_tokens": 100, "eval_learn": rows}
    keeptune.tune(inputs["base"], rows, out, fsdp=fsdp, config=config, **options)


def study(inputs, out, fsdp):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    second = {"method": "relora", "lora": 2, "epochs": 2, "stop": {"probe": "domain"}}
    plan = {
        "model": {"vocabulary": 300, "config": {"model_type": "llama"} | sizes},
        "data": {"general": {"source": inputs["old"]}, "domain": {"source": inputs["new"]}},
        "max_length": 16,
        "batch_size": 7,
        "probe_tokens": 100,
        "stages": [
            {"name": "first", "data": [{"name": "general", "tokens": 300}], "lr": 3e-3},
            {"name": "second", "data": [{"name": "domain", "tokens": 300}], "lr": 3e-3} | second,
        ],
    }
    keeptune.study(plan, out, fsdp=fsdp)


def rank(inputs, out, _):
    keeptune.examples.rank(inputs["pictures"], out, epochs=3, batch_size=7, method="skip-unforgettable")


def prune(inputs, out, _):
    result = keeptune.examples.prune(inputs["brief ranking"], out / "fewer.npz", remove="30%", verify=True)
    if not launched_index():  # it stores no result of its own
        (out / "result.json").write_text(result.model_dump_json())


def alternate(inputs, out, _):
    keeptune.examples.alternate(inputs["ranking"], out, size=8, epochs=1, turns=2)


def tasks(inputs, out, _, method="merged"):
    for number in range(2):
        options = {"model": inputs["encoder"], "method": method, "max_length": 24} if not number else {}
        keeptune.tasks.add(out, f"t{number}", tiny.task(number), epochs=1, batch_size=7, **options)


def sequences(inputs, out, _):
    config = {"language_model": inputs["base"], "methods": {"lamol": {"share": 0.5}}}
    options = {"method": ["merged", "lamol"], "epochs": 1, "batch_size": 7, "max_length": 24}
    keeptune.tasks.run(inputs["tasks"], out, model=inputs["encoder"], config=config, **options)


def facts(inputs, out, _):
    options = {"epochs": 2, "batch_size": 3, "lr": 1e-2, "withheld": tiny.facts(4, seed=2)}
    keeptune.facts.run(inputs["base"], inputs["facts"], out, method="oracle", **options)


def teach(inputs, out, _):
    config = {"methods": {"anchor": SETTINGS["anchor"], "recall": {"written": 1, "completions": 0}}}
    rows = [{"text": text} for text in tiny.sentences(4)]
    keeptune.facts.teach(inputs["base"], rows, out, steps=3, lr=1e-3, lora=4, probe_tokens=0, config=config)


def periods(inputs, out, _):
    keeptune.facts.periods(inputs["base"], inputs["periods"], out, batch_size=3, lr=1e-2)


def meta_train(inputs, out, _):
    keeptune.facts.meta_train(inputs["base"], tiny.facts(20), out, steps=2, lr=1e-2, config={"lora": 2})


def repair(inputs, out, _):
    options = {
        "budget": "2%",
        "probe_tokens": 100,
        "eval_keep": inputs["old"],
        "lora": 0,
        "config": {"methods": {"anchor": SETTINGS["anchor"]}},
    }
    keeptune.repair(inputs["base"], inputs["forgetful"], inputs["new"], out, **RUN | options)


def sweep(inputs, out, fsdp):
    options = {"eval_keep": inputs["old"], "probe_tokens": 100, "method": "plain", "time": 1e-3, "lora": 0}
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP=str(fsdp)):  # as the launcher sets it
        keeptune.sweep(inputs["base"], inputs["new"], out, **RUN | options)


# Dropout's masks depend on how the rows are divided.
_SHARDABLE = [
    name for name in method_names() if find_method(name).shardable and name not in ("dropout", "relora")
]
_without_dropout = mock.patch("torch.nn.functional.dropout", lambda values, *_, **__: values)
SHARDED = {
    **{name: partial(tune, method=name) for name in _SHARDABLE},
    "relora": partial(tune, method="relora+anchor", lora=4),
    "lora": partial(tune, method="anchor+l2-sp", lora=4, adapter=True, settings={}),
    "gpt-2": partial(tune, model="gpt2", settings={}),
    "measured": measured,
    "chat": chat,
    "preferences": preferences,
    "study": study,
    "sweep": sweep,
}
COMMANDS = {
    "tasks": _without_dropout(tasks),
    "sequences": _without_dropout(sequences),
    **{
        job.__name__: job
        for job in (study, rank, prune, alternate, facts, teach, periods, meta_train, repair, sweep)
    },
}
REPLICATED = {
    **{name: partial(tune, method=name) for name in ("durable", "ewc", "flow", "osf", "rho-1")},
    "der++": _without_dropout(partial(tasks, method="der++")),  # each process replays every remembered row
    "sam": partial(tune, method="sam+replay", lora=4),
    "measured": measured,
    "chat": chat,
    "preferences, lora": partial(preferences, lora=4),
    **COMMANDS,
}

# One process would draw or round otherwise.
UNCOMPARED = {
    "a-gem": (partial(tasks, method="a-gem"), False),
    "bf16": (partial(tune, method="plain", precision="bf16"), True),
}


def watched(job, *arguments):
    """Run it, and say what this process did."""
    tokens, steps = Counter(), []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings >= 300:
            work = "trained" if torch.is_grad_enabled() else "sampled" if inputs[0].shape[1] == 1 else "read"
            tokens[work] += inputs[0].numel()
        elif isinstance(module, torch.nn.Conv2d) and torch.is_grad_enabled():
            tokens["trained"] += len(inputs[0])

    def look(optimizer, *_):
        # At its usual epsilon, Adam turns the rounding of a gradient near zero into a good part of a step.
        for group in optimizer.param_groups:
            group["eps"] = 1e-6
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        moments = [state["exp_avg"] for state in optimizer.state.values() if "exp_avg" in state]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norm = sum(
            (one.full_tensor() if isinstance(one, DTensor) else one).square().sum() for one in gradients
        )
        held = [
            sum((one.to_local() if isinstance(one, DTensor) else one).numel() for one in kind)
            for kind in (weights, gradients, moments)
        ]
        steps.append({"norm": float(norm) ** 0.5, "held": held})

    with register_module_forward_pre_hook(count), register_optimizer_step_pre_hook(look):
        job(*arguments)
    return {"tokens": tokens, "steps": steps}


def main(folder):
    inputs, index = json.loads((folder / "inputs.json").read_text()), int(os.environ["RANK"])
    compared = [
        (name, (job, jobs is SHARDED)) for jobs in (REPLICATED, SHARDED) for name, job in jobs.items()
    ]
    for name, (job, fsdp) in *compared, *UNCOMPARED.items():
        out = folder / f"{name}-{fsdp}"
        Path(f"{out}.{index}.json").write_text(json.dumps(watched(job, inputs, out, fsdp)))
        gc.collect()
        gc.freeze()  # as conftest.py does
    try:
        tune(inputs, folder / "refused", True, "ewc")
    except keeptune.InputError as error:
        (folder / f"refused.{index}.txt").write_text(str(error))
    killed_after(3, folder)


def killed_after(steps, folder):
    def kill(optimizer, *_):
        if launched_index() == 1 and any(state["step"] == steps for state in optimizer.state.values()):
            os.kill(os.getpid(), signal.SIGKILL)

    inputs = json.loads((folder / "inputs.json").read_text())
    register_optimizer_step_pre_hook(kill)
    keeptune.tune(inputs["base"], inputs["new"], folder / "killed", **KILLED)


if __name__ == "__main__":
    with mock.patch("keeptune.reporting.charts.run_charts", lambda _: []):
        if sys.argv[2:]:
            killed_after(int(sys.argv[2]), Path(sys.argv[1]))
        else:
            main(Path(sys.argv[1]))
