import copy
import csv
import json
import shutil
from collections import Counter

import pytest
import tiny
import torch
from stopping import stop_at_checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune.inputs.files.hub import streamed_file
from keeptune.inputs.rows import text_digest
from keeptune.jobs.study.inputs import StudyInputs
from keeptune.jobs.study.plan import plan_arms, plan_names, read_plan
from keeptune.jobs.study.stages import plan_stages, train_stage
from keeptune.train.gradients import Gradients
from keeptune.train.loop import Diverged

HELD_OUT = 20  # a tenth of the domain's rows: test and validation in turn
MODEL = {
    "vocabulary": 300,
    "config": {
        "model_type": "llama",
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
}
SMALL = {
    "model": MODEL,
    "seeds": 1,
    "max_length": 16,
    "batch_size": 16,
    "probe_tokens": 300,
    "inspect": False,
    "values": {"size": 1500, "general_tokens": 2400, "later_tokens": 1200, "pretrain_lr": 2e-2, "lr": 2e-2},
    "grid": {"mix": [0, 0.25, 1]},
}


def small(basis="compute-matched", **changes):
    return copy.deepcopy(SMALL) | {"extends": basis} | changes


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    return {
        "general": tiny.write_rows(folder / "general.jsonl", tiny.sentences(400)),
        "domain": tiny.write_rows(folder / "domain.jsonl", tiny.invoices(200)),
    }


def spy(patch, pages=False):
    """The batches that the loop is given, a list for each stage."""
    stages, compute = [], Gradients.compute

    def record(*arguments):
        *_, step, batch = arguments
        if step == 0 or not stages:
            stages.append([])
        stages[-1] += batch.inputs["input_ids"].tolist()
        return compute(*arguments)

    patch.setattr(Gradients, "compute", record)
    if not pages:
        patch.setattr("keeptune.jobs.study.run.render_study", lambda _: "")
    return stages


@pytest.fixture
def trained(monkeypatch):
    return spy(monkeypatch)


@pytest.fixture(scope="module")
def done(tmp_path_factory, data):
    """A finished compute-matched study, and the blocks of each stage of each arm. Do not change it."""
    out = tmp_path_factory.mktemp("study") / "out"
    with pytest.MonkeyPatch.context() as patch:
        stages = spy(patch, pages=True)
        result = keeptune.study(small(), out, data=data)
    assert len(stages) == 8
    return out, result, [stages[:3], stages[3:6], [stages[6], [], stages[7]]]


def by_digest(texts):
    return sorted(texts, key=text_digest)


def tokenizer_of(out):
    return AutoTokenizer.from_pretrained(next((out / "tokenizers").iterdir()))


def test_compute_matched_arms_train_on_equal_tokens(done):
    _, result, arms = done
    assert [sum(len(block) - 1 for stage in arm for block in stage) for arm in arms] == [5100] * 3
    assert [sum(sum(stage.tokens.values()) for stage in run.stages) for run in result.runs] == [5100] * 3
    assert [run.stages[0].tokens.get("domain", 0) for run in result.runs] == [0, 375, 1500]
    assert arms[0][2] == arms[1][2] == arms[2][2]
    # The tiny language repeats a few blocks by chance.
    assert len(set(map(tuple, arms[0][0])) & set(map(tuple, arms[0][2]))) < len(arms[0][2]) / 4


def test_each_token_of_the_domain_is_a_target_exactly_once(done):
    out, _, arms = done
    tokenizer, general = tokenizer_of(out), set(map(tuple, arms[0][0]))
    used = [Counter(tuple(one) for one in arm[0] + arm[1] if tuple(one) not in general) for arm in arms]
    assert used[0] == used[1] == used[2]
    rows = tokenizer(by_digest(tiny.invoices(200))[HELD_OUT:])["input_ids"]
    stream = [token for row in rows for token in [*row, tokenizer.eos_token_id]]
    # A block's first token is context, and is the last target of the block before.
    assert used[0] == Counter(tuple(stream[at : at + 16]) for at in range(0, 1500, 15))


def test_mix_1_has_no_second_stage(done):
    first, second, _ = done[1].runs[2].stages
    assert (second.steps, second.tokens, second.key, second.probes) == (0, {}, first.key, first.probes)


def test_the_table_holds_what_plain_transformers_measures(done):
    out, result, _ = done
    rows = list(csv.DictReader((out / "results.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == 3 * 3 * 2
    (row,) = (one for one in rows if (float(one["mix"]), one["stage"], one["probe"]) == (0.25, "3", "domain"))
    assert (row["method"], row["seed"]) == ("plain", "0")
    model = AutoModelForCausalLM.from_pretrained(out / "stages" / result.runs[1].stages[2].key / "model")
    rows = tokenizer_of(out)(by_digest(tiny.invoices(200))[:HELD_OUT:2])["input_ids"]
    windows = [torch.tensor([ids[at : at + 16]]) for ids in rows for at in range(0, len(ids) - 1, 15)]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in windows)
    assert float(row["loss"]) == pytest.approx(total / sum(len(ids) - 1 for ids in rows), abs=1e-3)
    learned, retained = (stage.probes["domain"].loss for stage in result.runs[0].stages[1:])
    assert learned < result.runs[0].stages[0].probes["domain"].loss - 1
    assert retained > learned


def test_a_study_extends_without_redoing_anything(tmp_path, done, data, trained):
    out = shutil.copytree(done[0], tmp_path / "out")
    assert keeptune.study(small(), out, data=data) == done[1]
    assert not trained
    plan = small(grid={"mix": [0], "later_lr": [1e-3, 1e-2]})
    plan["data"] = {"general": {}, "domain": {}, "cloze": {"use": "probe"}}
    cloze = [{"context": "the cat sees", "continuation": " a basket"}]
    result = keeptune.study(plan, out, data=data | {"cloze": cloze})
    assert len(trained) == 1
    assert [stage.key for stage in result.runs[0].stages] == [one.key for one in done[1].runs[0].stages]
    assert result.runs[0].stages[0].probes["cloze"].accuracy in (0, 1)
    assert len(list((out / "stages").iterdir())) == 9


def test_a_study_does_not_continue_from_a_damaged_stage(tmp_path, done, data):
    out = shutil.copytree(done[0], tmp_path / "out")
    for weights in out.glob("stages/*/model/model.safetensors"):
        weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with pytest.raises(keeptune.InputError, match=r"model\.safetensors is damaged"):
        keeptune.study(small(grid={"mix": [0], "later_lr": [1e-3, 1e-2]}), out, data=data)


def test_a_shared_stage_does_not_show_the_curve_of_another_domain(tmp_path, done, data, trained):
    out = shutil.copytree(done[0], tmp_path / "out")
    other = data | {"domain": [{"text": text} for text in tiny.invoices(200, seed=1)]}
    (run,) = keeptune.study(small(grid={"mix": [0]}), out, data=other).runs
    old, new = done[1].runs[0].stages[0], run.stages[0]
    assert new.key == old.key
    assert new.trace == [point for point in old.trace if point.probe == "general"] != old.trace


def first_stage(plan, **data):
    read = read_plan({"max_length": 16, "data": {name: {} for name in data}} | plan, None)
    arms = plan_arms(read, {}, "")
    inputs = StudyInputs(read, "", arms, data, None, True)
    return plan_stages(arms[0], 0, inputs)[0], inputs


def test_a_key_follows_content_and_not_paths(tmp_path, base, data):
    like, old = shutil.copytree(base, tmp_path / "like"), tiny.invoices(200)
    moved = shutil.copy(data["domain"], tmp_path)

    def key(model=base, replayed=data["domain"], space=" ", **probes):
        plan = stage(method="replay", methods={"replay": {"data": str(replayed)}})
        rows = [{"text": f"{row}{space};"} for row in range(40)]
        return first_stage(plan | {"model": {"like": str(model)}}, general=rows, **probes)[0].key

    usual = key()
    assert key(like, moved) == usual
    assert key(space="\t") != usual  # the same digests and lengths
    assert key(held=[{"text": text} for text in old]) != usual  # the probe's rows are not replayed
    config = json.loads((like / "config.json").read_bytes()) | {"num_hidden_layers": 1}
    (like / "config.json").write_text(json.dumps(config))
    assert key(like) != usual


def test_a_method_s_file_is_read_in_the_plan_s_encoding(base, tmp_path):
    (path := tmp_path / "old.txt").write_text("Dışarıda", "cp1254")
    plan = stage(method="replay", methods={"replay": {"data": str(path)}})
    plan |= {"model": {"like": str(base)}, "encoding": f"{path}=cp1254"}
    _, inputs = first_stage(plan, general=[{"text": f"{row} ;"} for row in range(40)])
    corpus = inputs.method_file(str(path))[1]
    assert corpus.encoder.decode(corpus.tokens(0).ids[:-1]) == "Dışarıda"


def test_blocks_begin_with_the_start_token_and_long_prompts_are_named(chat):
    rows = [{"prompt": "?" + "x" * 40 * (row % 2), "completion": str(row)} for row in range(60)]
    _, inputs = first_stage(stage() | {"model": {"pretrained": str(chat)}, "max_length": 32}, general=rows)
    assert {block.ids[0] for block in inputs.sets["general"].blocks} == {tiny.tokenizer().bos_token_id}
    assert "30 of the 60 rows" in inputs.warnings[0]


def test_a_plan_s_values_and_stages_win_over_what_it_inherits():
    def values(**plan):
        return [arm.values for arm in plan_arms(read_plan({"extends": "data-matched"} | plan, None), {}, "")]

    assert [one["size"] for one in values(values={"size": 7})] == [7] * 5
    assert values(stages=stage(lr="$lr")["stages"]) == [{"lr": 2e-3}]


def test_a_streamed_folder_is_read_again_once_it_changes(tmp_path):
    for text in "one", "another":
        tiny.write_rows(tmp_path / "train.jsonl", [text])
        assert json.loads(streamed_file(str(tmp_path), 1).read_bytes()) == {"text": text}


def test_a_stage_that_cannot_be_inspected_is_still_scored(tmp_path, base, data, trained):
    plan = stage(method="k-adapter", data=[{"name": "general", "tokens": 30}])
    plan |= {
        "model": {"pretrained": str(base)},
        "data": {"general": {}},
        "max_length": 16,
        "probe_tokens": 60,
    }
    result = keeptune.study(plan, tmp_path, data={"general": data["general"]})
    assert result.runs[0].stages[0].inspection is None
    assert "not inspected" in result.warnings[0]


def test_a_stopped_study_resumes_to_the_same_figures(tmp_path, done, data, trained, monkeypatch):
    plan = small(grid={"mix": [0.25]}, checkpoint_every=4)
    stop_at_checkpoint(monkeypatch, lambda: keeptune.study(plan, tmp_path, data=data))
    (run,) = keeptune.study(plan, tmp_path, data=data).runs
    assert trained == done[2][1]
    for resumed, whole in zip(run.stages, done[1].runs[1].stages, strict=True):
        assert (resumed.probes, resumed.trace) == (whole.probes, whole.trace)


def test_arms_share_pretraining_stop_early_and_are_inspected(tmp_path, data, trained):
    grid = [
        {"method": ["plain"], "lr": [0.1]},
        {"method": ["plain", "relora"], "lora": [2], "embeddings": [True]},
    ]
    plan = small("finetune-only", grid=grid, inspect=True)
    plan["values"] |= {"size": 45, "epochs": 30}
    result = keeptune.study(plan, tmp_path, data=data)
    assert [run.method for run in result.runs] == ["plain", "lora", "relora"]
    assert len(trained) == 1 + 2 * 3
    full, lora, relora = (run.taught for run in result.runs)
    assert full.stopped_early
    assert len(trained[1]) == 3 * (full.epochs + 2)
    assert full.tokens == {"domain": 45 * full.epochs}
    assert lora.inspection.summary["cka"] < 1
    assert result.runs[0].stages[0].inspection is None
    assert relora.probes != lora.probes


def test_a_pretrained_model_with_a_share_of_replay_and_an_lr_that_diverges(tmp_path, base, data, trained):
    portions = [{"name": "domain", "tokens": 720}, {"name": "general", "share": 0.25}]
    stages = [{"name": "only", "lr": "$lr", "epochs": 2, "method": "anchor", "data": portions}]
    plan = {key: SMALL[key] for key in ("max_length", "probe_tokens", "inspect")} | {
        "model": {"pretrained": str(base)},
        "data": {name: {"source": str(path)} for name, path in data.items()},
        "grid": {"lr": [1e30, 1e-3]},
        "stages": stages,
    }
    result = keeptune.study(plan, tmp_path)
    assert (result.unfinished, [run.values for run in result.runs]) == (0, [{"lr": 1e-3}])
    assert any("not finite" in warning for warning in result.warnings)
    assert result.runs[0].stages[0].tokens == {"domain": 1440, "general": 480}
    assert len(set(map(tuple, trained[-1]))) > 120  # the second epoch continues, and does not start over


def test_an_arm_that_diverges_on_one_seed_is_left_out_whole(tmp_path, base, data, trained, monkeypatch):
    def unlucky(planned, *rest):
        if (planned.seed, planned.settings.lr) == (1, 1e-2):
            raise Diverged("The loss is not finite.")
        train_stage(planned, *rest)

    monkeypatch.setattr("keeptune.jobs.study.run.train_stage", unlucky)
    plan = {key: SMALL[key] for key in ("max_length", "probe_tokens", "inspect")} | {
        "model": {"pretrained": str(base)},
        "data": {"domain": {"source": str(data["domain"])}},
        "grid": {"lr": [1e-2, 1e-3]},
        "stages": [{"name": "only", "lr": "$lr", "data": [{"name": "domain", "tokens": 360}]}],
    }
    result = keeptune.study(plan, tmp_path, seeds=2)
    assert (result.unfinished, [run.values["lr"] for run in result.runs]) == (0, [1e-3, 1e-3])


def test_the_published_preset_on_local_files(tmp_path, base, data, trained):
    preset = {key: value for key, value in SMALL.items() if key != "model"} | {"grid": {"mix": [1]}}
    preset |= {"model": {"like": str(base)}, "data": {}}
    for name, path in data.items():
        (tmp_path / name).mkdir()
        shutil.copy(path, tmp_path / name / "train.jsonl")
        preset["data"][name] = {"source": str(tmp_path / name), "stream_rows": 150}
    plan = {"extends": "compute-matched", "presets": {"published": preset}}
    outline = keeptune.study(plan, preset="published", dry_run=True)
    assert sum("was not fetched" in warning for warning in outline.warnings) == 2
    (run,) = keeptune.study(plan, tmp_path / "out", preset="published").runs
    assert [sum(stage.tokens.values()) for stage in run.stages] == outline.arms[0].tokens == [3900, 0, 1200]
    assert run.stages[0].trace[0].loss > 5.5  # fresh weights, not the base's


@pytest.mark.parametrize("name", plan_names())
@pytest.mark.parametrize("preset", [None, "published"])
def test_built_in_plans_are_sound(name, preset):
    plan = read_plan(name, preset)
    arms = plan_arms(plan, {}, name)
    assert set(plan.data) == {"general", "domain"}
    assert len({repr(arm.stages) for arm in arms}) == len(arms) > 1
    assert (plan.model.like is not None) == (arms[0].stages[0].data[0].tokens > 1e9) == bool(preset)


def test_a_dry_run_counts_and_writes_nothing(tmp_path, data, cli, trained):
    files = [part for name, path in data.items() for part in ("--data", f"{name}={path}")]
    arguments = "study", "quick", *files, "--set", "mix=0,.5", "--seeds", 2, "--out", tmp_path / "out"
    code, printed, errors = cli(*arguments, "--dry-run", "--json")
    outline = json.loads(printed)
    assert (code, outline["stages_left"], len(outline["arms"])) == (0, 12, 2)
    assert outline["arms"][0]["tokens"][0] == pytest.approx(3e6, abs=63)
    assert outline["arms"][1]["values"]["mix"] == 0.5
    assert outline["seconds_left"] > 0
    assert "so it repeats them" in errors
    assert not trained
    assert not (tmp_path / "out").exists()


def test_report_rebuilds_the_page_and_other_commands_keep_out(tmp_path, done, base, data, cli):
    out = shutil.copytree(done[0], tmp_path / "out")
    page = (out / "report.html").read_text(encoding="utf-8")
    (out / "report.html").unlink()
    shutil.rmtree(out / "stages")
    assert cli("report", out)[0] == 0
    assert (out / "report.html").read_text(encoding="utf-8") == page
    with pytest.raises(keeptune.InputError, match="keeptune study"):
        keeptune.tune(base, data["domain"], out)


def test_advice_about_a_flag_names_the_plan_s_key(tmp_path, data, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr("keeptune.jobs.study.run.estimate_seconds", out_of_memory)
    with pytest.raises(
        keeptune.RunError, match=r"(?s)Out of memory.*--batch-size is batch_size; --config is the plan"
    ):
        keeptune.study(small(), data=data, dry_run=True)
    with pytest.raises(keeptune.InputError, match=r"old--lora\.jsonl: no such file"):
        keeptune.study(small(), data=data | {"general": tmp_path / "old--lora.jsonl"}, dry_run=True)


def test_flags_override_the_plan_and_are_refused_by_their_names():
    plan = read_plan("quick", None, seeds=7, log="tensorboard", fsdp=None)
    assert (plan.seeds, plan.log, plan.fsdp) == (7, ["tensorboard"], False)
    with pytest.raises(keeptune.InputError, match="--seeds cannot be 0"):
        keeptune.study("quick", seeds=0, dry_run=True)


def stage(**changes):
    return {"stages": [{"name": "one", "lr": 1e-3, "data": [{"name": "general"}]} | changes], "grid": {}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 2}, r"Unknown key seed .* seeds\?"),
        (stage(epoch=2), r"Unknown key stages\[1\].epoch .* epochs\?"),
        (stage(data=[{"name": "general", "form": 0.5}]), r"stages\[1\].data\[1\].form .* from\?"),
        (stage(data=[{"name": "genral"}]), r"stages\[1\].data\[1\].name .* 'genral'"),
        (stage(data=[{"name": "general", "to": 0}]), r"stages\[1\].data .* no tokens"),
        (stage(data=[{"name": "general", "to": 1.5}]), r"stages\[1\].data\[1\].to .* cannot be 1.5"),
        (stage(lr="$rate"), r"stages\[1\].lr .* \$rate"),
        (stage(method="anchr"), r"stages\[1\].method .* 'anchr'"),
        (
            stage(method="relora"),
            r"stages\[1\] .* relora .* Add --lora 16.\nIn a study's plan, --lora is a stage's lora",
        ),
        (stage(lora=True), r"stages\[1\].lora .* give a number"),
        (stage(method="sam", methods={"sam": {"radios": 1}}), r"stages\[1\].methods.sam.radios"),
        (stage(stop={"probe": "other"}), r"stages\[1\].stop.probe"),
        ({"stages": [{"name": "one", "data": [{"name": "general"}]}]}, r"stages\[1\].lr is missing"),
        (stage() | {"grid": {"mix": [0, 1]}}, "variable mix .* changes nothing"),
        (stage() | {"model": {"config": MODEL["config"] | {"hiden_size": 8}}}, r"model.config.hiden_size"),
        (stage() | {"model": {"config": MODEL["config"] | {"hidden_size": 7}}}, "model .* cannot be built"),
        (stage() | {"model": {"config": MODEL["config"] | {"model_type": "mistral"}}}, "model .* cannot run"),
        (stage() | {"model": {"config": MODEL["config"] | {"model_type": "bert"}}}, "would see the token"),
        (stage() | {"model": {}}, "model in .* exactly one"),
        (stage() | {"data": {"general": {}}}, "--data general=FILE"),
    ],
)
def test_a_faulty_plan_is_refused_by_its_key_before_any_training(
    tmp_path, data, monkeypatch, changes, message
):
    monkeypatch.setattr("keeptune.jobs.study.stages.train", None)
    plan = {"model": MODEL, "data": {"general": {"source": str(data["general"])}}} | stage() | changes
    with pytest.raises(keeptune.InputError, match=message):
        keeptune.study(plan, tmp_path / "out")
    assert not (tmp_path / "out").exists()
