"""Masks under the real chat templates that TRL ships, against TRL's own labels."""

import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
import tiny
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import keeptune
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder
from keeptune.inputs.reader import Reader
from keeptune.inputs.similarity import exchange

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
# Those for pictures take no plain text.
FOR_PICTURES = "idefics2", "idefics3", "llava_next", "smolvlm"
NAMES = sorted(
    {path.stem.removesuffix("_training") for path in FOLDER.glob("*_training.jinja")} - {*FOR_PICTURES}
)
# Later versions of a template differ little, and compiling each takes most of the time.
FAMILIES = [name for name in NAMES if not re.search(r"_v\d+$", name)]
CONTROL = re.compile(
    r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:assistant|user)>"
)
EMPTY_THOUGHT = re.compile(r"\A\s*(?:<think>)?\s*</think>")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, item):
    return {"id": call_id, "type": "function", "function": {"name": "stock", "arguments": {"item": item}}}


def result(call_id, text):
    return turn("tool", text, tool_call_id=call_id, name="stock")


SCHEMA = {"type": "object", "properties": {"item": {"type": "string", "description": "The item."}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": SCHEMA}}]
FIRST, SECOND = "a1B2c3D4e", "f5G6h7I8j"
ASKED, ANSWERED = turn("user", "Asked?"), turn("assistant", "Said.")
CALLED = [turn("assistant", "", tool_calls=[call(FIRST, "M6")]), result(FIRST, "Returned\n")]
BOTH = turn("assistant", "", tool_calls=[call(FIRST, "M6"), call(SECOND, "M8")])
# Each has the words that TRL's labels must hold for the template to count as taking the row.
ROWS = [
    ({"messages": [turn("user", "Asked? \n"), turn("assistant", "Once."), ASKED, ANSWERED]}, "Once"),
    ({"messages": [ASKED, ANSWERED | {"reasoning_content": "Thought.", "thinking": "Thought."}]}, "Thought"),
    ({"messages": [ASKED, *CALLED, *CALLED, ANSWERED], "tools": TOOLS}, "M6"),
    ({"messages": [ASKED, BOTH, CALLED[1], result(SECOND, "Returned"), ANSWERED], "tools": TOOLS}, "M8"),
]


@cache
def encoder_of(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(source, words="")
    tokenizer.add_tokens(sorted(set(CONTROL.findall(source))), special_tokens=True)
    return Encoder(tokenizer)


def runs(encoder, ids, marks):
    """The stretches with loss. TRL also counts an empty think block, and the white space after a turn."""
    groups = groupby(zip(ids, marks, strict=True), key=lambda pair: bool(pair[1]))
    texts = (encoder.decode([token for token, _ in group]) for marked, group in groups if marked)
    return [EMPTY_THOUGHT.sub("", text).strip() for text in texts]


def ours(name, row):
    (found,) = Reader([row])
    tokens = encoder_of(name).conversation(found.content)
    return runs(encoder_of(name), tokens.ids, tokens.trained)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_is_where_trls_training_template_puts_it(name):
    encoder, compared = encoder_of(name), 0
    marking = (FOLDER / f"{name}_training.jinja").read_text(encoding="utf-8")
    for row, needed in ROWS:
        try:
            labels = encoder.tokenizer.apply_chat_template(
                row["messages"], row.get("tools"), chat_template=marking, return_assistant_tokens_mask=True
            )
        except Exception:
            continue
        expected = runs(encoder, labels["input_ids"], labels["assistant_masks"])
        if needed not in str(expected):
            continue
        found, compared = ours(name, row), compared + 1
        # These two end a whole text otherwise than TRL's versions of them do.
        if name.startswith(("glm", "olmo3_instruct")):
            expected[-1] = re.sub(r"<\|\w+\|>\Z", tiny.EOS, expected[-1])
        if name.startswith("phi"):
            expected[-1] = expected[-1].removesuffix(tiny.EOS).strip()
        assert found == expected
    assert compared


@pytest.mark.parametrize("name", FAMILIES)
def test_no_prompt_or_result_has_loss_and_no_call_is_lost(name):
    for row, _ in ROWS[2:]:
        try:
            trained = str(ours(name, row))
        except UnusableRow as error:
            assert re.search("refuses it|leaves out", str(error))
        else:
            assert not re.search("Asked|Returned|Counts", trained)
            assert len(re.findall("M6|M8", trained)) == 2


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "gptoss", "muse_spark", "qwen3_5_think"])
def test_a_completion_has_the_labels_that_sft_trainer_gives_it(name, tmp_path):
    encoder = encoder_of(name)
    answer = ANSWERED | ({"reasoning_content": "Thought."} if "think" in name else {})
    row = {"prompt": [ASKED, turn("assistant", "Wrong."), ASKED], "completion": [answer]}
    settings = SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], max_length=None)
    model = tiny.model(vocab_size=len(encoder.tokenizer))
    trainer = SFTTrainer(
        model, settings, train_dataset=Dataset.from_list([row]), processing_class=encoder.tokenizer
    )
    batch = trainer.data_collator([trainer.train_dataset[0]])
    ids = batch["input_ids"][0].tolist()
    assert ours(name, row) == runs(encoder, ids, (batch["labels"][0] != -100).tolist())
    assert encoder.conversation(next(iter(Reader([row]))).content).ids == ids


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nThought.\n</think>\n\nSaid.<|im_end|>"),
        ("qwen3_5_think", "Thought.\n</think>\n\nSaid.<|im_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Thought.<|end|><|start|>assistant<|channel|>final<|message|>"
            "Said.<|return|>",
        ),
    ],
)
def test_reasoning_reaches_the_template_however_the_row_spells_it(name, expected):
    spellings = [ANSWERED | {field: "Thought."} for field in ("reasoning_content", "thinking", "reasoning")]
    for answer in *spellings, turn("assistant", "<think>\nThought.\n</think>\n\nSaid."):
        assert ours(name, {"messages": [ASKED, answer]}) == [expected]


def test_a_call_or_text_that_the_template_drops_costs_the_row():
    with pytest.raises(UnusableRow, match="leaves out a tool call"):
        ours("gptoss", {"messages": [ASKED, BOTH], "tools": TOOLS})
    with pytest.raises(UnusableRow, match="leaves out the text beside a tool call"):
        ours("llama3_1", {"messages": [ASKED, CALLED[0] | {"content": "One moment."}], "tools": TOOLS})


def test_results_without_names_or_ids_get_those_of_their_calls():
    calls = [{"name": name, "arguments": {}} for name in ("first", "second")]
    (row,) = Reader(
        [{"messages": [ASKED, BOTH | {"tool_calls": calls}, turn("tool", "1"), turn("tool", "2")]}]
    )
    for name in "gemma4", "muse_spark":
        text = encoder_of(name).template.render(row.content).text
        assert re.findall("(?:response:|tool )(first|second)", text) == ["first", "second"]


def test_a_template_that_takes_only_short_ids_is_given_them():
    template = tiny.TEMPLATE.replace(
        "{{ m.content }}",
        "{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}{{ c.function.name }} {{ c.id }}"
        "{{ raise_exception('Nine letters') if c.id | length != 9 else '' }}{% endfor %}",
    )
    for given, used in (FIRST, FIRST), ("call_1", "call00001"):
        (row,) = Reader(
            [{"messages": [ASKED, BOTH | {"tool_calls": [call(given, "M6")]}, result(given, "1")]}]
        )
        assert Encoder(tiny.tokenizer(template)).template.render(row.content).text.count(used) == 2


def test_a_result_written_as_the_users_turn_has_no_loss():
    wrapped = turn("user", "<tool_response>\nReturned\n</tool_response>")
    row = {"messages": [ASKED, turn("assistant", "Once.", reasoning_content="Hm."), wrapped, ANSWERED]}
    assert ours("qwen3", row) == ["<think>\nHm.\n</think>\n\nOnce.<|im_end|>", "Said.<|im_end|>"]


def test_the_name_of_a_channel_is_trained_and_is_no_part_of_the_answer():
    (row,) = Reader([{"messages": [ASKED, ANSWERED]}])
    assert exchange(encoder_of("gptoss").conversation(row.content), encoder_of("gptoss")).answer == "Said."


def test_pairs_are_previewed_with_both_answers(chat):
    rows = [{"prompt": f"row {n}", "chosen": f"yes {n}", "rejected": f"no {n}"} for n in range(4)]
    rows[1]["prompt"] = "long " * 50
    for options, end, shown in ({}, "", range(4)), ({"model": chat, "max_length": 40}, tiny.END, [0, 2, 3]):
        examples = keeptune.data(rows, **options).examples
        assert [(one.trained, one.rejected) for one in examples] == [
            (f"yes {n}{end}", f"no {n}{end}") for n in shown
        ]
