import io
import json
import shutil

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune.jobs.chat import screen

pytestmark = pytest.mark.usefixtures("no_charts")
ROWS = [{"prompt": f"q{row}", "completion": "x;"} for row in range(8)]
BRIEF = {"method": "plain", "steps": 1, "batch_size": 4, "lr": 0.05, "probe_tokens": 0}
SYSTEM, TOKENS = "Be brief.", 6


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Its weights are large, so that every token of a prompt changes the answer."""
    model = tiny.model(initializer_range=0.5, tie_word_embeddings=False)
    model.lm_head.weight.data[[*range(4), *range(98, 260)]] = 0  # it writes printable text, and never stops
    model.generation_config.repetition_penalty = 5.0
    return tiny.save(tmp_path_factory.mktemp("start"), model, tiny.tokenizer(tiny.TEMPLATE, adds_bos=True))


@pytest.fixture(scope="module")
def run(start, tmp_path_factory):
    out = tmp_path_factory.mktemp("chat") / "run"
    keeptune.tune(start, ROWS, out, system=SYSTEM, text=False, **BRIEF)
    return out


def continued(folder, text, special=False):
    """By plain transformers."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, add_special_tokens=special, return_tensors="pt")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder)
    new = model.generate(ids, max_new_tokens=TOKENS, repetition_penalty=1.0)[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def answers(folder, *prompts, system=SYSTEM):
    text, said = tiny.BOS + (f"<|start|>system\n{system}<|end|>\n" if system else ""), []
    for prompt in prompts:
        text += f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n"
        said.append(continued(folder, text))
        text += f"{said[-1]}<|end|>\n"
    return said


def talk(run, prompt, **options):
    return keeptune.chat(run, prompt=prompt, max_new_tokens=TOKENS, **options).turns


def test_each_model_has_its_own_conversation_under_the_trained_system_prompt(run, start, capsys):
    turns = talk(run, ["hello", "more"], base=True)
    shown = capsys.readouterr().out
    tuned, base = answers(run / "model", "hello", "more"), answers(start, "hello", "more")
    assert [turn.answer for turn in turns] == tuned and [turn.base_answer for turn in turns] == base
    assert tuned != base != answers(start, "hello", "more", system=None)
    assert any(tuned[0].strip() in line and base[0].strip() in line for line in shown.splitlines())


def test_a_system_prompt_that_is_lost_is_asked_for(run, tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path))
    with pytest.raises(keeptune.InputError, match="--system"):
        talk(run / "model", "hello")
    assert talk(run, "hello", system="Sing.")[0].answer == answers(run / "model", "hello", system="Sing.")[0]


def test_typed_lines_are_turns_and_answers_alone_are_printed(run, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO('hello\n\nmore\n/new\n"""two\nlines"""\n/exit\nunread\n'))
    code, out, _ = cli("chat", run, "--max-new-tokens", TOKENS)
    expected = [*answers(run / "model", "hello", "more"), *answers(run / "model", "two\nlines")]
    assert (code, out.splitlines()) == (0, expected)
    _, out, _ = cli("chat", run, "--prompt", "hello", "--max-new-tokens", TOKENS, "--json")
    assert json.loads(out)["turns"] == [{"prompt": "hello", "answer": expected[0], "base_answer": None}]


def test_an_answer_is_printed_while_it_is_written_and_can_be_interrupted(run, capsys, monkeypatch):
    typed, printed = io.StringIO("stop this\nhello\n"), []
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)

    def watch(module, inputs):
        if isinstance(module, torch.nn.Embedding) and typed.tell():
            printed.append(capsys.readouterr().out.strip("\n> "))
            if sum(map(bool, printed)) == 2 and printed[-1]:
                raise KeyboardInterrupt

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        turns = talk(run, None)
    assert [(turn.prompt, turn.answer) for turn in turns] == [("hello", *answers(run / "model", "hello"))]


def test_a_models_words_cannot_steer_the_terminal(capsys):
    for view in screen.streaming(), screen.side_by_side(["Tuned", "Base"]):
        with view as show:
            show(0, "[red]\x1b[2J")
        assert "[red]\\x1b[2J" in capsys.readouterr().out


def test_old_turns_make_room_and_a_prompt_that_cannot_fit_is_refused(run):
    long = "Z" * 120
    assert talk(run, [long, long + "?"])[1].answer == answers(run / "model", long + "?")[0]
    with pytest.raises(keeptune.InputError, match="takes 1 to 255"):
        talk(run, "Z" * 300)


def test_without_a_template_a_prompt_ends_as_in_training_or_is_continued(start, tmp_path):
    plain = tiny.save(tmp_path / "plain", AutoModelForCausalLM.from_pretrained(start))
    keeptune.tune(plain, ROWS, tmp_path / "run", config={"prompt_separator": " => "}, **BRIEF)
    assert talk(tmp_path / "run", ["a", "q1"])[1].answer == continued(tmp_path / "run" / "model", "q1 => ")
    assert talk(plain, "the cat")[0].answer == continued(plain, "the cat")


def test_an_answer_ends_with_its_turn(start, tmp_path):
    keeptune.tune(start, ROWS, tmp_path / "run", lora=8, adapter=True, **BRIEF | {"steps": 1})
    (turn,) = talk(tmp_path / "run", "q1", base=True)
    assert turn.answer != turn.base_answer == answers(start, "q1", system=None)[0]
    keeptune.tune(start, ROWS, tmp_path / "taught", **BRIEF | {"steps": 25})
    assert talk(tmp_path / "taught", "q1")[0].answer == "x;"


def test_the_starting_model_is_the_very_one_or_is_asked_for(start, tmp_path):
    own = shutil.copytree(start, tmp_path / "models" / "own")
    keeptune.tune(own, ROWS, tmp_path / "run", **BRIEF)
    tiny.model(seed=1).save_pretrained(own)
    with pytest.raises(keeptune.InputError, match=r"has changed.*--base-model"):
        talk(tmp_path / "run", "a", base=True)
    shutil.rmtree(own)
    for model in tmp_path / "run", start:
        with pytest.raises(keeptune.InputError, match="--base-model"):
            talk(model, "a", base=True)
    assert talk(tmp_path / "run", "a", base_model=start)[0].base_answer == answers(start, "a", system=None)[0]


def test_a_run_of_the_first_release_finds_its_base():
    (turn,) = talk(tiny.FORMAT_1 / "finished", "the cat", base=True)
    assert turn.base_answer == continued(tiny.FORMAT_1 / "base", "the cat", special=True)


@pytest.mark.slow
def test_an_adapter_stays_on_its_base_in_four_bits(tmp_path):
    model = tiny.model(hidden_size=64, initializer_range=0.5)
    start = tiny.save(tmp_path / "start", model, tiny.tokenizer(tiny.TEMPLATE))
    keeptune.tune(start, ROWS, tmp_path / "run", lora=2, adapter=True, four_bit=True, **BRIEF | {"lr": 1e-9})
    (turn,) = talk(tmp_path / "run", "q1", base=True)
    assert turn.answer == turn.base_answer != talk(start, "q1")[0].answer
