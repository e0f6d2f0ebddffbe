"""`check --lm-eval` on local task files, against lm-eval's own entry point."""

import json
import random

import pytest
import tiny
import torch
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from peft import LoraConfig, get_peft_model
from scipy.stats import binomtest
from transformers import AutoModelForCausalLM

import keeptune
from keeptune import InputError

pytestmark = pytest.mark.usefixtures("no_charts")
SMALL = {"probe_tokens": 100}
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{start}}",
    "doc_to_choice": "{{endings}}",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}
PERPLEXITY = {
    "output_type": "loglikelihood_rolling",
    "doc_to_text": "",
    "doc_to_target": "{{start}}",
    "metric_list": [{"metric": "bits_per_byte"}],
}
GENERATED = {
    "output_type": "generate_until",
    "doc_to_text": "{{start}}",
    "doc_to_target": "{{endings[0].split()[0]}}",
    "generation_kwargs": {"until": ["."], "max_gen_toks": 4},
    "metric_list": [{"metric": "exact_match"}],
}


@pytest.fixture(autouse=True)
def _offline_and_quick(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    # Its own tasks take long to index, so the test's stand in for them.
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "tasks" / "manager.py"))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture
def task(tmp_path):
    """Write a task whose right ending is in the base's language, and whose wrong one is an invoice."""

    def write(name, kind=CHOICE, **fields):
        rows = [
            {"start": " ".join(words[:2]), "endings": [" ".join(words[2:]), invoice[:8]]}
            for words, invoice in zip(map(str.split, tiny.sentences(24, 5)), tiny.invoices(24), strict=True)
        ]
        data = {"test": str(tiny.write_rows(tmp_path / f"{name}.jsonl", rows))}
        source = {"data_files": data, "cache_dir": str(tmp_path / "datasets")}
        config = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (tmp_path / "tasks").mkdir(exist_ok=True)
        path = tmp_path / "tasks" / f"{name}.yaml"
        path.write_text(json.dumps(config | kind | fields))
        return path

    return write


def by_lm_eval(folder, path, **options):
    manager = TaskManager(include_defaults=False)
    arguments = {"pretrained": str(folder), "dtype": "float32"} | options
    output = simple_evaluate(
        "hf", arguments, [str(path)], device="cpu", task_manager=manager, bootstrap_iters=0
    )
    return output["results"][path.stem], output["samples"][path.stem]


def test_flips_are_those_of_lm_eval_and_a_fall_fails_the_budget(tmp_path, task, base, forgetful):
    path = task("endings", num_fewshot=1)
    state = random.getstate()
    result = keeptune.check(base, forgetful, lm_eval=path, budget="1e9%", out=tmp_path / "run", **SMALL)
    assert random.getstate() == state
    (old, old_samples), (new, new_samples) = by_lm_eval(base, path), by_lm_eval(forgetful / "model", path)
    was, now = ({one["doc_id"] for one in samples if one["acc"]} for samples in (old_samples, new_samples))
    found = result.lm_eval["endings"]
    assert (found.documents, found.metric, set(found.lost), set(found.gained)) == (
        24,
        "acc",
        was - now,
        now - was,
    )
    assert (found.accuracy.before, found.accuracy.after) == pytest.approx((old["acc,none"], new["acc,none"]))
    assert found.accuracy.p_value == pytest.approx(binomtest(len(was - now), len(was ^ now)).pvalue)
    assert not result.budget.passed
    assert any("accuracy on the task endings fell" in reason for reason in result.budget.reasons)
    assert 'id="lm-eval"' in (tmp_path / "run" / "report.html").read_text()

    task("endings", num_fewshot=0)
    with pytest.raises(InputError, match="lm-eval task list has changed"):
        keeptune.check(base, forgetful, lm_eval=path, budget="1e9%", out=tmp_path / "run", **SMALL)


@pytest.mark.usefixtures("small_builtin")
def test_a_keep_file_of_choices_gets_lm_evals_accuracies(tmp_path, task, base, forgetful):
    path = task("endings")
    rows = map(json.loads, (tmp_path / "endings.jsonl").read_text().splitlines())
    asked = [{"query": row["start"], "choices": row["endings"], "gold": 0} for row in rows]
    found = keeptune.check(base, forgetful, eval_keep={"asked": asked}, probe_tokens=2000).probes["asked"]
    expected = [by_lm_eval(folder, path)[0]["acc,none"] for folder in (base, forgetful / "model")]
    assert expected[0] != expected[1]
    assert [found.accuracy.before, found.accuracy.after] == pytest.approx(expected)


def test_a_folder_gives_all_its_tasks_and_one_with_no_marks_is_reported(cli, task, base, forgetful):
    task("written", GENERATED)
    path = task("bytes", PERPLEXITY)
    command = "check", base, forgetful, "--lm-eval", path.parent, "--lm-eval-limit", 5, "--probe-tokens", 100
    code, printed, _ = cli(*command, "--json")
    tasks = json.loads(printed)["lm_eval"]
    assert code == 0
    assert {name: (one["documents"], one["metric"]) for name, one in tasks.items()} == {
        "bytes": (5, None),
        "written": (5, "exact_match"),
    }
    before, after = tasks["bytes"]["metrics"]["bits_per_byte"]
    assert before < after


def test_a_group_is_judged_as_a_whole(task, base, forgetful):
    task("first")
    group = task("second").with_name("both.yaml")
    group.write_text("group: both\ntask: [first, second]\n")
    result = keeptune.check(base, forgetful, lm_eval=group, budget="1e9%", **SMALL)
    assert {name: one.group for name, one in result.lm_eval.items()} == {
        "both": None,
        "first": "both",
        "second": "both",
    }
    assert result.lm_eval["both"].accuracy.flips.right_to_wrong == 2 * len(result.lm_eval["first"].lost)
    assert [reason.split()[4] for reason in result.budget.reasons if "the task" in reason] == ["both"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_measured_as_lm_eval_measures_it(tmp_path, task, base):
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "adapter")
    path = task("bytes", PERPLEXITY)
    found = keeptune.check(base, tmp_path / "adapter", lm_eval=[path], **SMALL).lm_eval["bytes"]
    expected = by_lm_eval(base, path, peft=str(tmp_path / "adapter"))[0]["bits_per_byte,none"]
    before, after = found.metrics["bits_per_byte"]
    assert before != after == pytest.approx(expected, abs=1e-4)


def test_bad_tasks_are_refused(tmp_path, monkeypatch, task, base):
    good = task("endings")
    (tmp_path / "broken.yaml").write_text("task: [")
    cases = {
        "endigns": r"no such task\. Did you mean endings",
        " , ": "names no task",
        str(tmp_path / "absent.yaml"): "no such task file",
        str(tmp_path / "broken.yaml"): r"broken\.yaml cannot be loaded",
        f"endings,{good}": "endings twice",
        str(task("risky", unsafe_code=True)): "runs code that the model writes",
    }
    for tasks, message in cases.items():
        with pytest.raises(InputError, match=message):
            keeptune.check(base, base, lm_eval=tasks, **SMALL)
    with pytest.raises(InputError, match="needs tasks to limit"):
        keeptune.check(base, base, lm_eval_limit=5)
    monkeypatch.setattr("keeptune.jobs.check.harness.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install '\.\[lm-eval\]'"):
        keeptune.check(base, base, lm_eval="endings", **SMALL)


def test_an_output_head_trained_apart_is_not_tied_again(task, base):
    tuned = AutoModelForCausalLM.from_pretrained(base)
    tuned.lm_head.weight = torch.nn.Parameter(torch.zeros_like(tuned.lm_head.weight))
    found = keeptune.check(base, tuned, lm_eval=task("bytes", PERPLEXITY), lm_eval_limit=3, **SMALL)
    before, after = found.lm_eval["bytes"].metrics["bits_per_byte"]
    assert after > before + 0.1
