"""The user's own prompts, answered before and after."""

import json

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune import InputError
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Conversation, Text
from keeptune.measure.answers import own_question
from keeptune.setup.settings import CheckSettings
from keeptune.setup.sources import open_prompts

pytestmark = pytest.mark.usefixtures("no_charts")
SMALL = {"probe_tokens": 100, "config": {"behaviour": False, "answer_tokens": 12}}
ASKED = [{"role": "user", "content": "Hi, you"}]


def read(tmp_path, name, content, **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_prompts(tmp_path / name, CheckSettings(**settings))


def greedy(folder, ids):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    new = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :]
    return tokenizer.decode(new).removesuffix(tiny.EOS)


@pytest.mark.parametrize("name", ["prompts.txt", "prompts"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_file_has_a_prompt_a_line(tmp_path, name, encoding):
    long = "word " * 2000 + "end"
    rows = read(tmp_path, name, f"Hi, you\r\n\r\nCafé, please\r\n{long}".encode(encoding)).rows
    assert [(row.line, row.content) for row in rows] == [
        (1, Text("Hi, you")),
        (3, Text("Café, please")),
        (4, Text(long)),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Prompt\n"Hi, you"\n'),
        ("a.csv", 'id,question,answer\n1,"Hi, you",\n'),
        ("a.jsonl", '{"prompt": "Hi, you"}'),
        ("a.json", '[{"instruction": "Hi, you", "output": "Hello"}]'),
        ("a.jsonl", json.dumps({"messages": ASKED})),
        ("a.jsonl", json.dumps({"messages": [*ASKED, {"role": "assistant", "content": "Hello"}]})),
    ],
)
def test_rows_need_no_answer_and_lose_any_that_they_have(tmp_path, name, content):
    assert [row.content for row in read(tmp_path, name, content).rows] == [Conversation(ASKED)]


def test_a_column_can_be_named(tmp_path):
    prompts = read(
        tmp_path, "a.csv", 'Ticket,Team\n"Hi, you",7\n', columns={"prompt": "Ticket", "answer": "Reply"}
    )
    assert [row.content for row in prompts.rows] == [Conversation(ASKED)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", r"a\.txt is empty"),
        ("a.txt", " \n\n", r"a\.txt is empty"),
        ("a.csv", "prompt\n", r"a\.csv is empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"ticket": "b"}\n', r"line 2: .*'ticket'.*--column prompt=NAME"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": " "}\n', r"line 2: 'prompt' is empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n{"prompt": "c"}\n', r"a\.jsonl, line 2"),
        ("a.jsonl", '{"messages": [{"role": "system", "content": "a"}]}', r"line 1: there is no user turn"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": "absent.txt"}, r"absent\.txt: no such file"),
        ({"prompts": []}, "list of prompts is empty"),
        ({"prompts": ["a"], "text": False}, "--prompts shows text, and --no-text"),
        ({"prompts": ["a", "7" * 200]}, r"line 2: the prompt is too long.*answer_tokens = 56"),
        ({"config": {"answer_tokens": 5}}, "answer_tokens limits the answers to --prompts"),
    ],
)
def test_check_refuses_what_it_cannot_answer(base, options, message):
    with pytest.raises(InputError, match=message):
        keeptune.check(base, base, probe_tokens=100, **options)


def test_with_no_template_a_prompt_column_ends_as_in_training_and_a_text_is_continued():
    encoder = Encoder(tiny.tokenizer(), separator="\n=> ")
    rows = open_prompts([{"prompt": "a dog"}, "a dog"], CheckSettings()).rows
    assert [encoder.decode(own_question(row, encoder, 99, 9).ids) for row in rows] == ["a dog\n=> ", "a dog"]


def test_answers_are_those_of_plain_transformers(base, forgetful):
    prompts = ["the cat sees", "INV-12", "my sister likes the old gate today. an owl"]
    result = keeptune.check(base, forgetful, prompts=prompts, **SMALL)
    encoded = tiny.tokenizer()(prompts)["input_ids"]
    assert [(one.prompt, one.before, one.after) for one in result.answers] == [
        (prompt, greedy(base, ids), greedy(forgetful / "model", ids))
        for prompt, ids in zip(prompts, encoded, strict=True)
    ]


def test_a_chat_model_is_asked_through_its_template(chat):
    (answer,) = keeptune.check(chat, chat, prompts=["Hi, you"], system="Be brief.", **SMALL).answers
    turns = [{"role": "system", "content": "Be brief."}, *ASKED]
    encoded = AutoTokenizer.from_pretrained(chat).apply_chat_template(turns, add_generation_prompt=True)
    assert answer.before == greedy(chat, encoded["input_ids"])


def test_every_answer_is_printed_or_in_the_page_and_the_file_is_part_of_the_run(
    cli, tmp_path, base, forgetful
):
    prompts = [f"owl number {number}." for number in range(70)]
    file = tmp_path / "prompts.txt"
    file.write_text("\n".join(prompts))
    (tmp_path / "short.toml").write_text("answer_tokens = 4")
    command = (
        "check",
        base,
        forgetful,
        "--prompts",
        file,
        "--probe-tokens",
        100,
        "--config",
        tmp_path / "short.toml",
    )
    printed = cli(*command)[1]
    stored = json.loads(cli(*command, "--out", tmp_path / "run", "--json")[1])
    page = (tmp_path / "run" / "report.html").read_text()
    assert [answer["prompt"] for answer in stored["answers"]] == prompts
    assert all(prompt in printed and prompt in page for prompt in prompts)
    file.write_text("another")
    code, _, error = cli(*command, "--out", tmp_path / "run")
    assert (code, "the prompts file has changed" in error) == (2, True)


def test_tune_answers_with_the_base_and_with_the_saved_model(tmp_path, base, new_file):
    options = tiny.QUICK | SMALL | {"method": "plain", "lr": 3e-2, "prompts": ["the cat"]}
    (answer,) = keeptune.tune(base, new_file, tmp_path, **options).answers
    ids = tiny.tokenizer()("the cat")["input_ids"]
    assert (answer.before, answer.after) == (greedy(base, ids), greedy(tmp_path / "model", ids))
    assert answer.before != answer.after
    assert keeptune.report(tmp_path, text=False).answers == []
