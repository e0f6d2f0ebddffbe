"""The commands on a GPU, with models built from a config. Where there is none, they run on a pretend one."""

import gc
import json
import runpy
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import tiny
import torch
from peak import peak_bytes
from pretend_gpu import pretend_gpu
from safetensors.torch import load_file
from transformers import MixtralConfig, MixtralForCausalLM

import keeptune
from keeptune.measure.rules import Case, builtin_cases
from keeptune.methods.observers import Logbook
from keeptune.models.placement import choose_placement
from keeptune.train.gradients import Gradients

REAL = torch.cuda.is_available()
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_charts")]
needs_a_real_one = pytest.mark.skipif(not REAL, reason="needs a GPU")
on_gpu = nullcontext if REAL else pretend_gpu
RUN = tiny.QUICK | {"method": "plain", "lora": 0, "probe_tokens": 100}
FP32 = {"precision": "fp32", "behaviour": False}
ANSWERS = [{"prompt": f"q{row}", "completion": text[:8]} for row, text in enumerate(tiny.invoices(60))]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "the cat"} for row in ANSWERS]


def learned(base, data, out, options=None, **config):
    return keeptune.tune(base, data, out, config=config, **RUN | (options or {})).probes["held-out"].change


@pytest.mark.skipif(REAL, reason="the real one needs no test")
def test_the_pretend_gpu_refuses_what_cuda_does_and_counts_the_waits():
    with pretend_gpu() as gpu:
        device = choose_placement().device
        there = torch.ones(3).to(device, non_blocking=True)
        assert (2 * there + torch.tensor(1)).device == device and not gpu.waits
        for refused in (
            lambda: there + torch.ones(3),
            lambda: there + torch.ones(3, device="cpu:2"),
            lambda: torch.ones(3)[there.long()],
            lambda: torch.rand(3, device=device, generator=torch.Generator()),
            there.numpy,
        ):
            with pytest.raises(RuntimeError, match="device"):
                refused()
        for waits in (
            there.sum().item,
            there.tolist,
            there.cpu,
            there.nonzero,
            lambda: there[there > 0],
            lambda: there[torch.tensor([0, 1])],
            lambda: torch.ones(3).to(device),
        ):
            gpu.waits.clear()
            waits()
            assert len(gpu.waits) == 1


def test_tune_gives_the_cpus_result(tmp_path, base, new_file):
    options, config = {"method": "anchor", "lr": None}, FP32 | tiny.SMALL_ANCHOR
    expected = learned(base, new_file, tmp_path / "cpu", options, device="cpu", **config)
    with on_gpu():
        assert learned(base, new_file, tmp_path / "gpu", options, **config) == pytest.approx(
            expected, rel=0.02
        )


def test_a_second_job_is_held_to_two_teachers(tmp_path, chat):
    options = RUN | {"method": "anchor", "steps": 2, "config": FP32 | tiny.SMALL_ANCHOR}
    with on_gpu():
        keeptune.tune(chat, ANSWERS[:30], tmp_path / "1", **options)
        result = keeptune.tune(tmp_path / "1", ANSWERS[30:], tmp_path / "2", **options)
    assert len(result.line[0].scores) == 2 and result.drift.since == 1
    assert json.loads((tmp_path / "2" / "lessons.json").read_text())["original"]


def test_a_chat_model_is_tuned_as_on_a_small_card(tmp_path, monkeypatch, chat):
    """In bf16 with LoRA, small micro-batches and recomputed activations. Its answers are measured too."""
    short = builtin_cases()[::60]
    monkeypatch.setattr("keeptune.measure.behaviour.builtin_cases", lambda: short)
    monkeypatch.setattr(Case, "new_tokens", 6)
    config = {"precision": "bf16", "gradient_checkpointing": True, "micro_batch_tokens": 512}
    options = RUN | {"method": "anchor", "lora": 4, "steps": 2, "adapter": True}
    with on_gpu():
        result = keeptune.tune(chat, ANSWERS, tmp_path, config=config | tiny.SMALL_ANCHOR, **options)
    assert result.probes["held-out"].change < 0 and result.behaviour.passed


def test_bf16_learns_as_fp32_does_and_keeps_an_update_that_bf16_would_lose(tmp_path, base, new_file):
    expected = learned(base, new_file, tmp_path / "fp32", device="cpu")
    with on_gpu():
        assert learned(base, new_file, tmp_path / "bf16", precision="bf16") == pytest.approx(
            expected, rel=0.05
        )
        learned(base, new_file, tmp_path / "slow", {"lr": 1e-5}, precision="bf16")
    start = load_file(base / "model.safetensors")["model.norm.weight"]
    assert 0 < (tiny.weights(tmp_path / "slow")["model.norm.weight"] - start).abs().max() < 1e-3


def test_dpo_gives_the_cpus_result(tmp_path, chat):
    def margins(out, **config):
        found = keeptune.tune(chat, PAIRS, out, config=FP32 | config, **RUN).task.margins
        return [found.chosen[1] - found.chosen[0], found.rejected[1] - found.rejected[0]]

    expected = margins(tmp_path / "cpu", device="cpu")
    with on_gpu():
        assert margins(tmp_path / "gpu") == pytest.approx(expected, rel=0.02)
    assert expected[0] > expected[1] + 1


def test_a_run_resumes(tmp_path, monkeypatch, base, new_file):
    options, compute = {"checkpoint_every": 2}, Gradients.compute
    expected = learned(base, new_file, tmp_path / "cpu", device="cpu")
    with on_gpu():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Gradients, "compute", lambda *given: 1 / (2 - given[1]) and compute(*given))
            learned(base, new_file, tmp_path / "gpu", options, **FP32)
        assert learned(base, new_file, tmp_path / "gpu", options, **FP32) == pytest.approx(expected, rel=0.02)


def test_check_inspect_and_repair_give_the_cpus_results(tmp_path, base, forgetful, new_file, old_file):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.sentences(40, seed=7))

    def figures(out, **config):
        given = {"eval_keep": old_file, "probe_tokens": 100, "max_length": 32, "config": config}
        stress = {"eval_learn": new_file, "stress": other, "stress_steps": 2}
        checked = keeptune.check(base, forgetful, out=out / "check", **given | stress)
        keeptune.inspect(base, forgetful, out=out / "inspect", probe_tokens=64, max_length=32)
        repaired = keeptune.repair(
            base, forgetful, new_file, out / "repair", budget="5%", **tiny.QUICK | given
        )
        stressed = checked.stress.held_out.change
        return [checked.probes["old"].change, stressed, repaired.probes["held-out"].change]

    expected = figures(tmp_path / "cpu", device="cpu")
    with on_gpu():
        assert figures(tmp_path / "gpu", precision="fp32") == pytest.approx(expected, rel=0.05)


@contextmanager
def counting_waits():
    """Gives a list that grows by the place of each call for which the host waits."""
    if not REAL:
        with pretend_gpu() as gpu:
            yield gpu.waits
        return
    waits = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, _, file, line, *__: waits.extend(
            [f"{file}:{line}"] * ("called a synchronizing" in str(message))
        )
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("experts", "method", "lora", "tokens", "rows"),
    [
        (0, "plain", 4, 32, ANSWERS),
        (0, "anchor", 0, 256, ANSWERS),
        (2, "plain", 4, 32, ANSWERS),
        pytest.param(
            *(2, "anchor", 0, 64, PAIRS),
            marks=pytest.mark.xfail(
                REAL, reason="torch's grouped product waits on fp32 experts", strict=True
            ),
        ),
    ],
)
def test_the_host_waits_twice_a_step_however_many_passes_it_has(
    tmp_path, monkeypatch, chat, experts, method, lora, tokens, rows
):
    if experts:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = MixtralConfig(vocab_size=360, num_key_value_heads=2, num_local_experts=experts, **sizes)
        chat = tiny.save(tmp_path / "base", MixtralForCausalLM(config), tiny.tokenizer(tiny.TEMPLATE))
    ends = []
    monkeypatch.setattr(Logbook, "observe", lambda *_: ends.append(len(waits)))
    options = RUN | {"method": method, "lora": lora, "probe_tokens": 0}
    with counting_waits() as waits:
        keeptune.tune(
            chat,
            rows,
            tmp_path / "run",
            config={"precision": "bf16", "micro_batch_tokens": tokens},
            **options,
        )
    # The first step also samples, and fits the damping.
    later = waits[ends[0] : ends[-1]]
    assert 0 < len(later) <= 2 * (len(ends) - 1), Counter(later)


@needs_a_real_one
def test_a_four_bit_base_learns(tmp_path, new_file):
    pytest.importorskip("bitsandbytes")
    base = tiny.save(tmp_path / "base", tiny.model(hidden_size=64, intermediate_size=128))
    assert learned(base, new_file, tmp_path / "run", {"lora": 8, "four_bit": True, "method": "anchor"}) < 0


@needs_a_real_one
def test_what_torch_has_cached_counts_as_free():
    before = choose_placement().free_bytes()
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    assert choose_placement().free_bytes() == pytest.approx(before, abs=1 << 27)


@needs_a_real_one
def test_the_plan_is_near_the_peak(tmp_path):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
    }
    base = tiny.save(tmp_path / "base", tiny.model(**sizes))
    rows = [{"text": " ".join(tiny.invoices(400, seed))} for seed in range(4)]
    options = RUN | {
        "batch_size": 16,
        "max_length": 256,
        "probe_tokens": 0,
        "config": {"micro_batch_tokens": 2048},
    }
    planned = keeptune.dry_run(base, rows, **options).needed * 2**30
    gc.collect()
    peak = peak_bytes(lambda: keeptune.tune(base, rows, tmp_path / "run", **options), on_gpu=True)
    assert planned == pytest.approx(peak, rel=0.15)


@pytest.mark.skipif(REAL, reason="`make gpu` runs it at full size")
def test_the_benchmark_is_rehearsed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := Path(__file__).parent.parent / "benchmarks")
    monkeypatch.setattr("sys.argv", ["gpu.py", "--results", str(tmp_path)])
    monkeypatch.setenv("KEEPTUNE_CACHE", "")  # to have it put back
    runpy.run_path(str(folder / "gpu.py"), run_name="__main__")
    runs = json.loads((tmp_path / "gpu-rehearsal.json").read_text())
    assert {run["trainer"] for run in runs if run["tokens_per_second"] > 0} >= {"trl", "plain", "anchor"}
