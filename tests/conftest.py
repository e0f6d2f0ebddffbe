import gc
import os
import sys

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports every trainer to the hub

_SLOWEST = "test_real_models.py", "test_processes.py", "test_method_contract.py"


def pytest_collection_modifyitems(items):
    """Workers take whole files in this order, and a long one at the end would leave the other idle."""
    items.sort(key=lambda item: item.path.name not in _SLOWEST)


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    os.environ["KEEPTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Threads only slow tiny models down, and child processes must sum in the same order as this one.
    os.environ["OMP_NUM_THREADS"] = "1"
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Every run collects garbage, and walking the libraries' objects would take longer than a tiny run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _few_behaviour_prompts():
    """A quarter of them is enough for a collapse to be significant. `rules.builtin_cases` still gives all."""
    with pytest.MonkeyPatch.context() as patch:
        from keeptune.measure.rules import builtin_cases

        patch.setattr("keeptune.measure.behaviour.builtin_cases", lambda: builtin_cases()[::4])
        yield


@pytest.fixture(scope="module")
def no_charts():
    """For files of many runs whose charts nobody reads. Drawing takes a third of a tiny run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keeptune.reporting.charts.run_charts", lambda _: [])
        yield


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama that knows `tiny.sentences`."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("base"), tiny.pretrain(tiny.model(), tiny.sentences(400)))


@pytest.fixture(scope="session")
def chat(tmp_path_factory, base):
    """The same weights with a chat template, and a tokenizer that adds a start token."""
    import tiny
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(base)
    return tiny.save(tmp_path_factory.mktemp("chat"), network, tiny.tokenizer(tiny.TEMPLATE, adds_bos=True))


@pytest.fixture(scope="session")
def dropout(tmp_path_factory):
    """A tiny GPT-2, whose dropout is on."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("dropout"), tiny.model("gpt2"))


@pytest.fixture(scope="session")
def new_file(tmp_path_factory):
    import tiny

    return tiny.write_rows(tmp_path_factory.mktemp("data") / "invoices.jsonl", tiny.invoices(150))


@pytest.fixture(scope="session")
def old_file(tmp_path_factory):
    import tiny

    return tiny.write_rows(tmp_path_factory.mktemp("data") / "old.test.jsonl", tiny.sentences(30, seed=1))


@pytest.fixture(scope="session")
def forgetful(tmp_path_factory, base, new_file, old_file):
    """A finished, unprotected run that learned and forgot. Do not change it."""
    import keeptune

    out = tmp_path_factory.mktemp("forgetful") / "run"
    keeptune.tune(base, new_file, out, method="plain", steps=40, batch_size=4, lr=5e-3, eval_keep=old_file)
    return out


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process; give its exit code, standard output and standard error."""
    from keeptune.cli import main

    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["keeptune", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def scorer(tmp_path_factory, base):
    """Meta-trained on `tiny.facts`."""
    import tiny

    import keeptune

    out = tmp_path_factory.mktemp("scorer") / "scorer"
    keeptune.facts.meta_train(base, tiny.facts(60), out, steps=20, lr=1e-2, config={"lora": 4})
    return out


@pytest.fixture(scope="session")
def sorter(tmp_path_factory, chat):
    """A finished run that taught `chat` to label `serving.ROWS`, under a system prompt. Do not change it."""
    import serving

    import keeptune

    out = tmp_path_factory.mktemp("sorter") / "run"
    options = {"method": "plain", "steps": 120, "batch_size": 8, "lr": 1e-2, "probe_tokens": 0}
    keeptune.tune(chat, serving.ROWS, out, system=serving.SYSTEM, **options)
    return out
