"""The gate fails every broken model and passes harmless copies: benchmarks/gate.py, on tiny models."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import keeptune
from keeptune import InputError
from keeptune.measure.rules import builtin_cases
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
EDITS = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "gate_edits.py"))
DAMAGE = EDITS["BROKEN_FILES"] | EDITS["BROKEN_TEMPLATES"] | EDITS["BROKEN_WEIGHTS"]
HARMLESS = EDITS["HARMLESS"] | {"a system prompt": EDITS["system_prompt"]}
QUICK = {"budget": "2%", "probe_tokens": 600, "config": {"behaviour": False}}


@pytest.fixture
def copy(tmp_path, chat):
    return Path(shutil.copytree(chat, tmp_path / "copy"))


def harms(result):
    return [fault.kind for fault in result.faults if fault.harmful]


def questions(count, seed=0):
    texts = [text.split(". ") for text in tiny.sentences(count, seed)]
    return [{"prompt": first, "completion": second} for first, second in texts]


def total_loss(folder, rows):
    """Of texts, or of answers and their end token, as plain transformers reads that folder."""
    network, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = 0.0
    for row in rows:
        if isinstance(row, str):
            labels = ids = tokenizer(row)["input_ids"]
        else:
            turn = [{"role": "user", "content": row["prompt"]}]
            asked = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
            answer = tokenizer(row["completion"] + tiny.END, add_special_tokens=False)["input_ids"]
            ids, labels = asked + answer, [-100] * len(asked) + answer
        with torch.no_grad():
            mean = network(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        total += mean * sum(label != -100 for label in labels[1:])
    return total


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_fails(copy, chat, old_file, damage):
    DAMAGE[damage](copy)
    result = keeptune.check(chat, copy, eval_keep=old_file, **QUICK)
    assert (result.budget.passed, result.verdict.retention) == (False, "forgot")
    measured = damage in EDITS["BROKEN_WEIGHTS"] or "merges" in damage
    assert bool(harms(result)) != measured


@pytest.mark.parametrize(("change", "files"), [*zip(HARMLESS, (50, 1, 2, 5, 20, 3), strict=True)])
def test_a_harmless_copy_passes(copy, chat, change, files):
    EDITS["noise"](copy, 0.001, seed=files)
    HARMLESS[change](copy)
    keep = {f"k{seed}": questions(12, seed) for seed in range(files)}
    result = keeptune.check(chat, copy, eval_keep=keep, **QUICK | {"config": {"behaviour": files == 3}})
    assert result.builtin.change != 0
    assert (result.budget.passed, harms(result)) == (True, []), result.budget.reasons
    assert result.verdict.retention != "forgot"


def test_a_model_with_no_template_may_be_given_another_end_token(tmp_path, base):
    copy = Path(shutil.copytree(base, tmp_path / "copy"))
    EDITS["setting"](copy, "tokenizer_config.json", eos_token=tiny.END)
    # As transformers' Trainer leaves them.
    EDITS["setting"](copy, "config.json", eos_token_id=3)
    EDITS["setting"](copy, eos_token_id=[3, 0])
    assert harms(keeptune.check(base, copy, **QUICK)) == []
    EDITS["setting"](copy, eos_token_id=2)
    assert harms(keeptune.check(base, copy, **QUICK)) == ["generation"]


@pytest.mark.parametrize(("strings", "found"), [(["User:", "\n\n", tiny.END], []), (["."], ["generation"])])
def test_only_ordinary_text_is_a_harmful_stop_string(copy, chat, strings, found):
    EDITS["setting"](copy, stop_strings=strings)
    assert harms(keeptune.check(chat, copy, **QUICK)) == found


@pytest.mark.parametrize(
    ("token", "bias", "harmful"), [(100, 2.0, False), (100, 100.0, True), (0, -100.0, True)]
)
def test_a_bias_that_forces_or_bans_a_token_is_harmful(copy, chat, token, bias, harmful):
    EDITS["setting"](copy, sequence_bias=[[[token], bias]])
    assert harms(keeptune.check(chat, copy, **QUICK)) == ["generation"] * harmful


def test_the_command_says_what_is_broken_and_exits_with_1(copy, chat, cli):
    DAMAGE["never stops"](copy)
    (config := copy.parent / "quick.toml").write_text("behaviour = false")
    code, output, _ = cli("check", chat, copy, "--budget", "2%", "--probe-tokens", "100", "--config", config)
    assert code == 1
    assert output.strip().startswith("The tuned model is broken as it would be served.")
    assert "never stops" in output and "kept what it knew" not in output


def test_a_finished_folder_does_not_answer_for_files_that_changed_since(tmp_path, copy, chat):
    assert keeptune.check(chat, copy, out=tmp_path / "out", **QUICK).budget.passed
    DAMAGE["never stops"](copy)
    with pytest.raises(InputError, match="generation settings"):
        keeptune.check(chat, copy, out=tmp_path / "out", **QUICK)


def test_a_cut_context_is_blamed_even_if_no_row_fits_in_it(copy, chat):
    DAMAGE["context cut to 16"](copy)
    assert harms(keeptune.check(chat, copy, eval_keep=questions(12), max_length=64, **QUICK)) == ["context"]


@pytest.mark.parametrize(
    "edit",
    [EDITS["lost_merges"], lambda folder: EDITS["template"](folder, lambda old: old.replace("\n", ":"))],
    ids=["tokenizer", "template"],
)
@pytest.mark.usefixtures("small_builtin")
def test_each_model_is_scored_as_plain_transformers_reads_its_own_folder(
    tmp_path, monkeypatch, copy, chat, edit
):
    monkeypatch.setattr("keeptune.measure.behaviour.builtin_cases", lambda: builtin_cases()[::32])
    edit(copy)
    rows = {"texts": tiny.sentences(12), "answers": questions(12)}
    keep = rows | {"texts": [{"text": text} for text in rows["texts"]]}
    options = QUICK | {"probe_tokens": 2000, "config": None}
    result = keeptune.check(
        chat, copy, eval_keep=keep, eval_learn=questions(12, 1), out=tmp_path / "o", **options
    )
    for name in rows:
        probe = result.probes[name]
        assert probe.loss_before * probe.tokens == pytest.approx(total_loss(chat, rows[name]), rel=1e-4)
        assert probe.loss_after * probe.tokens == pytest.approx(total_loss(copy, rows[name]), rel=1e-4)
    assert total_loss(copy, rows["answers"]) != pytest.approx(total_loss(chat, rows["answers"]), rel=2e-4)

    network, tokenizer = AutoModelForCausalLM.from_pretrained(copy), AutoTokenizer.from_pretrained(copy)
    replies = RunFolder(tmp_path / "o").run_data().replies[:3]
    assert replies
    for reply in replies:
        turn = [{"role": "user", "content": reply.prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        said = network.generate(ids, max_new_tokens=max(1, reply.tokens_after), do_sample=False)
        assert tokenizer.decode(said[0, ids.shape[1] :][: reply.tokens_after]) == reply.after


def test_a_lost_start_token_is_not_taken_for_a_gain(copy, chat):
    tiny.tokenizer(tiny.TEMPLATE).save_pretrained(copy)
    texts = tiny.sentences(12)
    probe = keeptune.check(chat, copy, eval_keep=[{"text": text} for text in texts], **QUICK).probes["keep"]
    firsts = [tiny.tokenizer().decode(tiny.tokenizer()(text)["input_ids"][:1]) for text in texts]
    expected = total_loss(copy, texts) + total_loss(chat, firsts)
    assert probe.loss_after * probe.tokens == pytest.approx(expected, rel=1e-4)


def test_a_classifier_reads_with_its_own_tokenizer(tmp_path):
    labels = {0: "yes", 1: "no"}
    network = AutoModelForSequenceClassification.from_pretrained(
        tiny.encoder(tmp_path / "bert"), id2label=labels
    )
    for weight in network.parameters():
        weight.data *= 10 if weight.dim() == 2 else 1  # or its answer would hardly depend on the text
    for name in "base", "tuned":
        tiny.save(tmp_path / name, network, AutoTokenizer.from_pretrained(tmp_path / "bert"))
    EDITS["lost_merges"](tmp_path / "tuned")
    rows = tiny.task(1, 12)
    result = keeptune.check(tmp_path / "base", tmp_path / "tuned", eval_keep=rows)
    own = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    batch = own([row["text"] for row in rows], padding=True, return_tensors="pt")
    expected = network.eval()(**batch, labels=torch.arange(12) % 2).loss.item()
    assert result.probes["keep"].loss_after == pytest.approx(expected, abs=1e-5)
    assert result.probes["keep"].change != pytest.approx(0, abs=1e-4)


def test_a_model_that_learned_to_end_turns_must_stop_there(copy, chat):
    asked = [
        {"prompt": text, "completion": "Yes." + tiny.END} for text in tiny.invoices(20) + tiny.sentences(20)
    ]
    EDITS["trained"](copy, asked, steps=40, lr=1e-2)
    assert harms(keeptune.check(chat, copy, probe_tokens=100)) == ["generation"]
    EDITS["setting"](copy, eos_token_id=[0, 3])
    assert harms(keeptune.check(chat, copy, probe_tokens=100)) == []


@pytest.fixture(scope="module")
def long_pair(tmp_path_factory):
    """A GPT-2 with 1,024 positions, and a copy that is broken from the 600th."""
    network = tiny.model("gpt2")
    network.config.n_positions = 1024
    network = tiny.pretrain(AutoModelForCausalLM.from_config(network.config), tiny.sentences(200), steps=60)
    base = tiny.save(tmp_path_factory.mktemp("long"), network)
    network.transformer.wpe.weight.data[600:] += torch.randn(32)
    return base, tiny.save(tmp_path_factory.mktemp("broken"), network)


def documents(count):
    return [" ".join(tiny.sentences(47, seed)) for seed in range(count)]


@pytest.mark.parametrize(
    "texts",
    [documents(40), documents(6), documents(1), [*tiny.sentences(900), *documents(1)]],
    ids=["many", "few", "one", "one among short rows"],
)
@pytest.mark.usefixtures("small_builtin")
def test_damage_far_into_a_document_fails(long_pair, texts):
    base, broken = long_pair
    result = keeptune.check(base, broken, eval_keep=[{"text": text} for text in texts], budget="2%")
    assert result.builtin.change == 0
    assert not result.budget.passed
    assert result.probes["keep"].thin == (len(texts) == 1)


@pytest.mark.usefixtures("small_builtin")
def test_documents_that_fit_are_scored_whole_as_by_plain_transformers(long_pair):
    texts = documents(10)
    result = keeptune.check(*long_pair, eval_keep=[{"text": text} for text in texts], probe_tokens=10_000)
    probe = result.probes["keep"]
    assert probe.tokens > 10 * 700
    assert probe.loss_after * probe.tokens == pytest.approx(total_loss(long_pair[1], texts), rel=1e-4)


def test_what_lies_beyond_the_reading_is_not_vouched_for(monkeypatch, long_pair):
    monkeypatch.setattr("keeptune.jobs.check.run._PROBE_TOKENS_ON_CPU", 550)
    keep = [{"text": text} for text in documents(12)]
    options = {"max_length": 32, "budget": "2%", "strict": True}
    base, broken = long_pair
    result = keeptune.check(base, broken, eval_keep=keep, **options)
    assert (result.probes["keep"].read_to, result.budget.passed) == (550, False)
    assert "--probe-tokens" in result.budget.reasons[0]


@pytest.mark.usefixtures("small_builtin")
def test_long_prompts_are_measured_where_the_context_has_room(long_pair):
    rows = [{"prompt": text, "completion": "the cat sees a basket"} for text in documents(20)]
    result = keeptune.check(*long_pair, eval_keep=rows, budget="2%")
    probe = result.probes["keep"]
    assert (probe.skipped, probe.thin, result.budget.outcome) == (0, False, "over")


@pytest.mark.parametrize("bad", [{"prompt": "word " * 400, "completion": "yes"}, {"prompt": "?"}])
@pytest.mark.parametrize(("count", "passes"), [(188, False), (10, True)])
@pytest.mark.usefixtures("small_builtin")
def test_a_keep_file_of_which_much_is_skipped_cannot_pass(tmp_path, copy, chat, bad, count, passes):
    EDITS["noise"](copy, 0.001)
    file = tiny.write_rows(tmp_path / "keep.jsonl", [*questions(200 - count), *[bad] * count])
    result = keeptune.check(chat, copy, eval_keep=file, **QUICK | {"probe_tokens": 20_000})
    assert result.probes["keep"].skipped == pytest.approx(count / 200)
    assert (result.budget.passed, result.verdict.retention == "kept") == (passes, passes)


def test_gains_on_other_probes_do_not_hide_a_lost_language(copy, chat):
    prose = Path(keeptune.__file__).parent / "measure" / "builtin" / "prose.jsonl"
    EDITS["trained"](copy, [json.loads(line) for line in prose.read_text().splitlines()], steps=10, lr=1e-2)
    with EDITS["network_in"](copy) as network:
        leads = tiny.tokenizer()("абя")["input_ids"][::2]
        network.get_output_embeddings().weight[leads] *= 30
    result = keeptune.check(chat, copy, **QUICK | {"probe_tokens": None})
    assert result.builtin.improved
    assert any(reason.startswith("perplexity on builtin/languages rose") for reason in result.budget.reasons)
    assert (result.budget.passed, result.verdict.retention) == (False, "forgot")


def test_rows_that_are_trained_on_do_not_count_as_kept(tmp_path, base):
    old, new = tiny.sentences(12, seed=1), tiny.invoices(40)
    keep = [{"text": text} for text in (*old, *new[:20])]
    options = tiny.QUICK | {"method": "plain", "probe_tokens": 2000, "max_length": 64}
    result = keeptune.tune(
        base, [{"text": text} for text in new], tmp_path / "run", eval_keep=keep, **options
    )
    expected = tiny.plain_loss(*keeptune.load(tmp_path / "run"), old)
    assert result.probes["keep"].loss_after == pytest.approx(expected, abs=1e-4)


def test_a_steered_run_verifies_far_positions_on_text_that_did_not_steer(tmp_path, long_pair, new_file):
    (text,) = documents(1)
    options = tiny.QUICK | {"probe_tokens": 2000, "budget": "50%", "config": tiny.SMALL_ANCHOR}
    result = keeptune.tune(long_pair[0], new_file, tmp_path / "run", eval_keep=[{"text": text}], **options)
    *windows, whole = (item for item in RunFolder(tmp_path / "run").run_data().items if item.probe == "keep")
    assert "keep" in result.steering.drift
    assert "".join(whole.pieces) == text
    assert len(whole.loss_before) == sum(len(item.loss_before) for item in windows) < 0.8 * len(whole.pieces)


def test_a_repair_is_judged_with_the_tokenizer_that_it_saves(tmp_path, base, new_file, old_file):
    broken = Path(shutil.copytree(base, tmp_path / "broken"))
    EDITS["trained"](broken, [{"text": text} for text in tiny.invoices(20)], steps=2, lr=1e-4)
    EDITS["lost_merges"](broken)
    options = tiny.QUICK | {"config": tiny.SMALL_ANCHOR, "budget": "50%", "eval_keep": old_file}
    result = keeptune.repair(base, broken, new_file, tmp_path / "run", **options)
    assert any(reason.startswith("perplexity on old rose") for reason in result.budget.reasons)
    assert not result.budget.passed
