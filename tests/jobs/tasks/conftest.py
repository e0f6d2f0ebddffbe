import copy
from functools import cache

import pytest
import tiny

from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.data import Task
from keeptune.jobs.tasks.methods import make_method
from keeptune.jobs.tasks.network import load_encoder
from keeptune.jobs.tasks.trainer import TaskSettings, TaskTrainer, new_model


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def task():
    def make(number, rows=16):
        train, test = ([Labelled(**row) for row in tiny.task(number, rows, seed)] for seed in (0, 1))
        return Task(f"t{number}", train, test)

    return make


@pytest.fixture(scope="session")
def trained(bert, task):
    """Make a method's trainer, and train it on the first `tasks` of `tiny.task`."""
    load = cache(load_encoder)

    def make(spec, tasks=1, own=None, encoder=bert, **changes):
        settings = TaskSettings(**{"epochs": 2, "batch_size": 4, "lr": 1e-2, "width": 40} | changes)
        if spec == "paper":  # CTR in the paper's form
            spec, own = "ctr", {"routing": "transfer"} | (own or {})
        method, mode = make_method(spec, {spec.partition("@")[0]: own or {}}, None)
        network, tokenizer = load(str(encoder))
        model = new_model(copy.deepcopy(network), method, mode, settings)
        trainer = TaskTrainer(model, tokenizer, method, 24, settings)
        trainer.records = [trainer.learn([task(number)]) for number in range(tasks)]
        return trainer

    return make
