"""Rows that are longer than any default window are trained on whole, and change nothing else."""

from functools import partial

import pytest
import tiny
from stopping import stop_at_checkpoint
from transformers import LlamaConfig

import keeptune
from keeptune.jobs.tune import run
from keeptune.models.placement import Placement
from keeptune.runs.folder import RunFolder
from keeptune.train.gradients import Gradients

pytestmark = pytest.mark.usefixtures("no_charts")
SHORT = [{"prompt": f"{row} {text}", "completion": "the cat"} for row, text in enumerate(tiny.sentences(30))]
RUN = {"method": "plain", "lr": 1e-3, "probe_tokens": 0}


def words(tokens):
    return "~" * tokens


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("roomy"), tiny.model(max_position_embeddings=4096))


@pytest.fixture
def trained(monkeypatch):
    """The length of each row of each step."""
    lengths, compute = [], Gradients.compute
    monkeypatch.setattr(
        Gradients, "compute", lambda *given: lengths.extend(map(len, given[2].rows())) or compute(*given)
    )
    return lengths


def plan_of(*arguments, **options):
    def stop(plan):
        raise ZeroDivisionError(plan)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError) as stopped:
        patch.setattr(run, "require_methods_for_pairs", stop)
        keeptune.tune(*arguments, **options)
    return stopped.value.args[0]


def test_one_long_row_is_whole_and_leaves_the_other_sizes_alone(tmp_path, roomy):
    rows, long = [SHORT, [{"text": words(3000)}]], {"prompt": words(2500), "completion": words(500)}
    given = {"eval_learn": [*SHORT[:3], long | {"completion": "a dog"}]}
    short, mixed = (plan_of(roomy, one, tmp_path / "run", **given) for one in (rows, [*rows, [long]]))
    *others, whole = (tokens for _, tokens in mixed.examples)
    assert len(whole) == mixed.max_length > 3000 and sum(whole.trained) > 500
    assert others == [tokens for _, tokens in short.examples] and max(map(len, others)) == 256
    assert max(item.cost for item in mixed.probes[0].items) > 2500
    for one in short, mixed:
        sizes = one.batch_size, one.probe_tokens, one.language.window
        assert sizes == (4, 4096, 256) and one.language.tokens_per_step == short.language.tokens_per_step
    preview = keeptune.data([*rows, [long]], model=roomy)
    assert (preview.windows, preview.skipped, preview.truncated) == (len(mixed.examples), [], [])


def test_rows_to_measure_are_whole_even_if_no_training_row_is_as_long(tmp_path, roomy):
    long = {"prompt": words(900), "completion": words(300)}
    given = {"eval_learn": [*SHORT[:3], long], "eval_keep": [long | {"completion": "a dog"}]}
    plan = plan_of(roomy, SHORT, tmp_path / "run", **given)
    learn, keep = (max(item.cost for item in probe.items) for probe in plan.probes[:2])
    assert plan.max_length == 256 and learn > 1200 and keep > 900 and not plan.probes[0].skipped
    limited = plan_of(roomy, SHORT, tmp_path / "run", max_length=256, eval_learn=given["eval_learn"])
    assert [row.line for row in limited.probes[0].skipped] == [4]


def test_a_long_pair_is_trained_on_and_one_beyond_the_context_is_named(tmp_path, roomy, trained):
    pairs = [{"prompt": words(size), "chosen": "yes", "rejected": "no"} for size in (5, 6, 2100, 5000)]
    (warning,) = keeptune.tune(roomy, pairs, tmp_path, steps=1, **RUN).warnings
    assert sum(length > 2100 for length in trained) == 2 and max(trained) < 2200
    assert "line 4" in warning and "the model reads 4096 of its" in warning and "--max-length" not in warning


def test_the_room_follows_the_card(tmp_path, capsys):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    model = tiny.save(tmp_path, LlamaConfig(vocab_size=128256, max_position_embeddings=131072, **sizes))
    rows = [
        *SHORT,
        {"prompt": words(9000), "completion": "a dog"},
        {"prompt": "Q", "completion": words(30000)},
    ]
    plan = partial(keeptune.dry_run, model, rows, probe_tokens=0)
    large = plan(gpu_memory="80GB")
    assert large.max_length > 30000 and "Warning" not in capsys.readouterr().err
    assert (large.lora, large.gradient_checkpointing) == (0, True)
    small, said = plan(gpu_memory="24GB"), " ".join(capsys.readouterr().err.split())
    assert 9000 < small.max_length < 30000 and small.needed < small.free
    assert f"too short for rows of over {small.max_length:,}" in said
    assert "line 32: its answer is cut" in said and "line 31" not in said


@pytest.mark.slow
def test_a_run_keeps_its_lengths_when_it_is_resumed_or_repeated(tmp_path, monkeypatch, roomy, trained):
    rows = {"chat": [*SHORT[:6], {"prompt": words(2100), "completion": "a dog"}], "text": [words(600)]}
    files = [tiny.write_rows(tmp_path / f"{name}.jsonl", own) for name, own in rows.items()]
    out = tmp_path / "run"
    start = partial(keeptune.tune, roomy, files, out, epochs=1, batch_size=4, checkpoint_every=1, **RUN)
    stop_at_checkpoint(monkeypatch, start)
    monkeypatch.setattr(Placement, "free_bytes", lambda _: 1)
    start()
    begun = RunFolder(out).manifest().settings
    assert sorted(set(trained))[-2:] == [256, begun["max_length"]] and begun["max_length"] > 2100
    again = plan_of(out=tmp_path / "again", config=out / "job.toml")
    assert (again.max_length, again.window) == (begun["max_length"], 256)
    # A later stage has no room for the whole of that row, and replays its end.
    (replayed,) = plan_of(out, SHORT, tmp_path / "later", probe_tokens=0).language.earlier_rows
    longest = max(replayed, key=len)
    assert len(longest) == 2048 and longest.trained[-1]
