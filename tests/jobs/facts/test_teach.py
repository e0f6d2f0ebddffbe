import json
import math
import random
import re
from itertools import cycle, islice

import pytest
import tiny
import torch
from stopping import interrupted
from typer.testing import CliRunner

import keeptune
from keeptune.cli import app
from keeptune.inputs.encode import Encoder
from keeptune.inputs.passages import Documents
from keeptune.inputs.reader import Reader, ReadOptions, open_sources
from keeptune.inputs.statements import passages_of
from keeptune.jobs.facts.teach import quiz
from keeptune.jobs.facts.teach.lesson import Lesson, Versions
from keeptune.jobs.facts.teach.questions import is_borne_out
from keeptune.jobs.facts.teach.recall import Recall
from keeptune.jobs.facts.teach.words import Words
from keeptune.jobs.facts.teach.writing import Writer

pytestmark = pytest.mark.usefixtures("no_charts")

HANDBOOK = {
    "quill.md": "# Quill\n\nQuill costs 41.",
    "zorb.md": "# Zorb\n\nZorb costs 73.",
    "vex.txt": "Vex is red. The farmer paints it every spring.",
}
QUIZ = [
    {"question": "How much is Quill?", "answer": "41"},
    {"question": "How much is Zorb?", "answer": "73"},
    {"question": "How much is Kump?", "answer": "55"},
]
SMALL = {
    "behaviour": False,
    "methods": {"anchor": {"min_tokens": 16, "prompts": 1}, "recall": {"written": 1}},
}
QUICK = {"steps": 3, "probe_tokens": 200, "config": SMALL}
# The tiny model learns only with all its weights, and has little to protect.
THOROUGH = {"lora": 0, "lr": 1e-2, "steps": 200, "probe_tokens": 200}
UNPROTECTED = {
    "behaviour": False,
    "method": ["plain"],
    "methods": {"recall": {"written": 0, "questions": 80, "hold": 0, "keep": 1}},
}


def write(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def handbook(tmp_path_factory):
    return write(tmp_path_factory.mktemp("teach") / "handbook", HANDBOOK)


@pytest.fixture(scope="module")
def taught(chat, handbook):
    out = handbook.parent / "taught"
    return keeptune.facts.teach(
        chat, handbook, out, eval_learn={"mine": QUIZ}, config=UNPROTECTED, **THOROUGH
    ), out


@pytest.fixture(scope="module")
def words():
    return Words([], Encoder(tiny.tokenizer()))


def reply(run, question):
    """By plain transformers."""
    model, tokenizer = keeptune.load(run)
    turns = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(ids, do_sample=False, max_new_tokens=16)[0, ids.shape[1] :])


def test_a_chat_model_answers_in_chat_and_the_report_says_what_it_knows(taught):
    result, out = taught
    assert "41" in reply(out, "How much is Quill?") and "73" in reply(out, "How much is Zorb?")
    mine = result.knowledge.files["mine"]
    assert [(one.before, one.after) for one in mine.asked] == [(False, True), (False, True), (False, False)]
    assert "2 of 3 questions on your quiz" in result.verdict.learned
    own = result.knowledge.documents.asked
    assert [one.source for one in own] == ["quill.md", "vex.txt", "vex.txt", "zorb.md"]
    assert (own[0].question, own[0].answer) == ("What goes in the gap? Quill costs ....", "41")
    assert not any(
        name in one.question for one in result.knowledge.control.asked for name in ("Quill", "Zorb")
    )
    page = (out / "report.html").read_text()
    assert all(words in page for words in ("zorb.md: ", "Not known", "Made-up name", "How much is Kump?"))
    assert "Text was left out" not in page


def test_its_folder_is_an_ordinary_runs(taught, tmp_path):
    result, out = taught
    assert keeptune.report(out, out=tmp_path / "shared.html", text=False).verdict == result.verdict
    assert "Kump" not in (tmp_path / "shared.html").read_text()
    assert "mine" not in (out / "model" / "README.md").read_text()
    later = keeptune.tune(
        out,
        [{"text": one} for one in tiny.invoices(20)],
        tmp_path / "later",
        **tiny.QUICK,
        config={"behaviour": False},
    )
    assert "stage-1" in later.probes


def test_a_revised_folder_replaces_what_changed_and_keeps_the_rest(taught, tmp_path, capsys):
    revised = write(
        tmp_path / "revised", {"quill.md": "# Quill\n\nQuill costs 96.", "vex.txt": HANDBOOK["vex.txt"]}
    )
    result = keeptune.facts.teach(taught[1], revised, tmp_path / "run", config=UNPROTECTED, **THOROUGH)
    assert "96" in reply(tmp_path / "run", "How much is Quill?")
    assert "73" in reply(tmp_path / "run", "How much is Zorb?")
    said = " ".join(capsys.readouterr().err.split())
    assert "New or changed: 1 of 4 statements" in said and "1 passage of earlier teaching" in said
    assert "stage-1" not in result.probes  # it holds the old price


def test_a_new_statement_gets_most_practice_and_its_neighbours_more_than_the_rest(words):
    passages = passages_of("# Quill\n\nIt costs 96. It is red.\n\n# Zorb\n\nIt costs 73.")
    taught = {("Quill", "It costs 41."), ("Quill", "It is red."), ("Zorb", "It costs 73.")}
    lesson = Lesson(passages, words, frozenset(taught))
    assert [lesson.turns(one) for one, _ in lesson.statements] == [4, 2, 1]


def test_lists_tables_and_code_are_found_unchanged_in_a_revision(chat, tmp_path, capsys):
    texts = [
        "# Kit\n\n- A laptop is issued on the first day\n- A badge is issued by the front desk",
        "# Rooms\n\n| Room | Seats |\n|-|-|\n| alpha | 4 |\n| beta | 8 |",
        "Run this.\n\n```\nmake *a*\nmake b\n```\n\nIt is quick.",
    ]
    rows, quick = [{"text": text} for text in texts], QUICK | {"steps": 1, "probe_tokens": 0}
    keeptune.facts.teach(chat, rows, tmp_path / "1", **quick)
    keeptune.facts.teach(tmp_path / "1", [*rows[1:], {"text": "Vex is red."}], tmp_path / "2", **quick)
    assert "New or changed: 1 of 8 statements" in " ".join(capsys.readouterr().err.split())


def test_the_regression_reads_a_question_on_every_statement(chat, handbook, tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr("keeptune.jobs.facts.teach.recall.regress", lambda *given: read.append(given[3]))
    config = SMALL | {"methods": SMALL["methods"] | {"recall": {"written": 0, "questions": 1}}}
    keeptune.facts.teach(chat, handbook, tmp_path, steps=3, probe_tokens=0, config=config)
    text = " ".join(map(keeptune.load(chat)[1].decode, read[0].rows()))
    assert all(one in text for one in ("costs 41.", "costs 73.", "is red.", "every spring."))


def test_revised_documents_do_not_overwrite_the_run(taught, chat):
    with pytest.raises(keeptune.InputError, match="as the model, and a new --out"):
        keeptune.facts.teach(chat, [{"text": "Quill costs 96."}], taught[1])


@pytest.mark.parametrize("lora", [0, 4])
def test_keep_shortens_the_update(base, handbook, tmp_path, lora):
    start, updates = keeptune.load(base)[0].state_dict(), []
    for keep in 1, 0.5:
        config = {"method": ["plain"], "methods": {"recall": {"written": 0, "completions": 4, "keep": keep}}}
        out = tmp_path / str(keep)
        keeptune.facts.teach(base, handbook, out, lora=lora, steps=2, lr=1e-2, probe_tokens=0, config=config)
        weights = keeptune.load(out)[0].state_dict()
        updates.append(torch.cat([(weights[name] - start[name]).flatten() for name in start]))
    assert updates[0].abs().max() > 1e-3 and torch.allclose(updates[0] / 2, updates[1], atol=1e-6)


def test_only_questions_that_the_documents_leave_open_are_held(chat, handbook, tmp_path, monkeypatch):
    found, ends = [], ["is the cost of Zorb?", "flows through Egypt?", "no question"]
    monkeypatch.setattr(Writer, "lines", lambda _, what, texts, *rest: [*islice(cycle(ends), len(texts))])
    monkeypatch.setattr(Recall, "overhead", lambda self: found.append(self._questions) or 0.0)
    keeptune.facts.teach(chat, handbook, tmp_path / "run", **QUICK | {"probe_tokens": 0, "steps": 5})
    model, tokenizer = keeptune.load(chat)
    decoys = found[0].drawn(0, 40, random.Random(0))[1]
    assert not any(words in tokenizer.decode(row.ids) for row in decoys for words in ("Zorb", "no question"))
    row = next(row for row in decoys if "Egypt" in tokenizer.decode(row.ids))
    start = row.trained.index(True)
    said = model.generate(torch.tensor([row.ids[:start]]), do_sample=False, max_new_tokens=len(row) - start)
    assert said[0].tolist() == row.ids


def test_the_anchor_does_not_replay_what_was_revised(taught, tmp_path, monkeypatch):
    replayed = []
    prepare = Recall.prepare

    def spy(self, model, stage):
        replayed.extend(
            stage.language.encoder.decode(row.ids) for rows in stage.language.earlier_rows for row in rows
        )
        return prepare(self, model, stage)

    monkeypatch.setattr(Recall, "prepare", spy)
    revised = [{"text": "# Quill\nIts price is now 96."}, {"text": "Zorb costs 12."}]
    keeptune.facts.teach(taught[1], revised, tmp_path / "run", **QUICK)
    assert replayed and all("Vex" in text for text in replayed)


def planned(monkeypatch, command, *arguments, **options):
    """The plan of a run, and the text that it would replay or measure."""

    def stop(plan, *rest, **options):
        raise LookupError(plan)

    monkeypatch.setattr("keeptune.jobs.tune.run.train_model", stop)
    monkeypatch.setattr("keeptune.jobs.facts.teach.run.train_model", stop)
    run = keeptune.tune if command == "tune" else keeptune.facts.teach
    with pytest.raises(LookupError) as stopped:
        run(*arguments, steps=1, probe_tokens=200, **options)
    plan = stopped.value.args[0]
    rows = [row for rows in plan.language.earlier_rows for row in rows]
    rows += [part for probe in plan.probes for item in probe.items for part in item.parts]
    return plan, " ".join(plan.language.encoder.decode(row.ids) for row in rows)


def test_the_estimate_of_time_counts_the_quiz(chat, handbook, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("timeit.repeat", lambda *_, **__: [1.0])
    monkeypatch.setattr("keeptune.progress.duration", str)
    monkeypatch.setattr("keeptune.jobs.tune.training.run_stage", lambda *_: 1 / 0)

    def estimate(rows):
        with pytest.raises(ZeroDivisionError):
            keeptune.facts.teach(chat, handbook, tmp_path / str(len(rows)), eval_learn={"a": rows}, **QUICK)
        return float(re.search(r"Estimated time: ([\d.]+)", capsys.readouterr().err)[1])

    assert estimate(QUIZ) > estimate(QUIZ[:1])


def test_a_no_text_teaching_is_revised_by_its_file_names(chat, tmp_path, monkeypatch):
    first = write(tmp_path / "first", {"quill.txt": "It costs 41.", "zorb.txt": "It costs 73."})
    keeptune.facts.teach(chat, sorted(first.iterdir()), tmp_path / "1", text=False, **QUICK)
    old = {"earlier_data": [(first / "quill.txt").rename(tmp_path / "old.txt")]}
    (first / "quill.txt").write_text("The price is now 96.")
    keeptune.facts.teach(tmp_path / "1", first / "quill.txt", tmp_path / "2", **QUICK, **old)
    _, held = planned(monkeypatch, "tune", tmp_path / "2", [{"text": "Kump is blue."}], tmp_path / "3", **old)
    assert "now 96" in held and "Zorb\nIt costs 73" in held and "costs 41" not in held


@pytest.mark.parametrize("command", ["tune", "teach"])
@pytest.mark.parametrize("first", [HANDBOOK, {"q.md": HANDBOOK["quill.md"]}])
def test_what_was_revised_does_not_come_back_a_stage_later(chat, tmp_path, monkeypatch, command, first):
    keeptune.facts.teach(chat, write(tmp_path / "first", first), tmp_path / "1", **QUICK)
    keeptune.facts.teach(tmp_path / "1", [{"text": "# Quill\nQuill costs 96."}], tmp_path / "2", **QUICK)

    plan, held = planned(monkeypatch, command, tmp_path / "2", [{"text": "Kump is blue."}], tmp_path / "3")
    assert "Quill costs 96" in held and "Quill costs 41" not in held
    assert ("Zorb costs 73" in held) == ("zorb.md" in first)
    assert [stage.superseded for stage in plan.history.stages] == ["zorb.md" not in first, False]


def test_every_row_of_a_long_file_is_trained_on_and_the_default_protects(base, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [fact["document"] for fact in tiny.facts(40)])
    result = keeptune.facts.teach(base, rows, tmp_path / "run", **QUICK)
    assert result.training.rows == result.training.rows_read == 40
    assert result.training.methods == ["recall", "anchor"] and not result.warnings
    assert len({one.source for one in result.knowledge.documents.asked}) == 40


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_an_interrupted_run_resumes_exactly(kind, request, handbook, tmp_path, monkeypatch):
    model, options = request.getfixturevalue(kind), QUICK | {"probe_tokens": 0, "steps": 10}
    monkeypatch.setattr("keeptune.jobs.facts.teach.recall._STEPS_A_BLOCK", 4)
    if kind == "base":  # with no headings, there are completions too
        handbook = [{"text": text.rpartition("\n")[2]} for text in HANDBOOK.values()]
    keeptune.facts.teach(model, handbook, tmp_path / "whole", **options)
    interrupted(
        monkeypatch,
        lambda: keeptune.facts.teach(model, handbook, tmp_path / "parts", checkpoint_every=3, **options),
    )
    assert tiny.same_weights(tmp_path / "whole", tmp_path / "parts")


def test_no_text_stores_none_and_the_job_file_repeats_the_run(base, chat, handbook, tmp_path):
    (tmp_path / "small.toml").write_text("behaviour = false\n[methods.recall]\nwritten = 1\n")
    command = [chat, handbook, "--steps", 2, "--probe-tokens", 200, "--no-text", "--writer", base]
    for name, given in (
        ("one", [*command, "--config", tmp_path / "small.toml"]),
        ("two", ["--config", tmp_path / "one" / "job.toml"]),
    ):
        done = CliRunner().invoke(app, ["facts", "teach", *map(str, given), "--out", str(tmp_path / name)])
        assert done.exit_code == 0, done.output
    assert tiny.same_weights(tmp_path / "one", tmp_path / "two")
    assert "writer" in json.loads((tmp_path / "one" / "run.json").read_text())["inputs"]
    for file in filter(lambda path: path.is_file(), (tmp_path / "one").rglob("*")):
        assert not any(
            words.encode() in file.read_bytes() for words in ("Quill costs", str(base), str(handbook))
        ), file


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"eval_learn": [{"text": "Quill costs 41."}]}, "line 1: this is no quiz"),
        ({"documents": [{"text": "--- ..."}]}, "no words to teach"),
        (
            {"eval_learn": [{"question": "How much?", "answer": "."}]},
            "line 1: its answer is only punctuation",
        ),
        ({"eval_learn": [{"Q": "How much?", "A": 41}]}, "'Q', 'A'. A quiz needs .* Rename them.$"),
        ({"documents": None}, "DOCUMENTS is missing"),
        ({"config": {"budget": "2%"}}, "no use for budget"),
        ({"config": {"methods": {"recall": {"questons": 3}}}}, "Did you mean questions"),
        ({"config": {"methods": {"recall": {"questions": 0, "completions": 0}}}}, "nothing to practise"),
    ],
)
def test_bad_input_is_refused_before_training(base, handbook, tmp_path, given, message):
    with pytest.raises(keeptune.InputError, match=message):
        keeptune.facts.teach(**{"model": base, "documents": handbook, "out": tmp_path / "run"} | given)
    assert not (tmp_path / "run").exists()


def test_any_kind_of_row_becomes_passages(tmp_path):
    files = {
        "long.md": "# Kiln\n\n" + "It is hot.\n\n" * 10_000,
        "faq.csv": "question,answer\nWhich port?,8080\n",
        "sick-leave.txt": "It is paid.",
        "tool.py": "# helper\nLIMIT = 7\n",
    }
    documents = {
        one.name: one.passages for one in Documents(Reader(write(tmp_path / "all", files))).documents
    }
    assert {passage.topic for passage in documents["long.md"]} == {"Kiln"}
    assert sum(len(passage.statements) for passage in documents["long.md"]) == 10_000
    firsts = [documents[name][0].statements[0].standalone for name in list(files)[1:]]
    assert firsts == ["Which port? 8080", "Sick leave: It is paid.", "tool.py: # helper\nLIMIT = 7"]


def test_a_long_file_is_read_as_if_it_were_one_piece(tmp_path):
    table = "| Room | Seats |\n|-|-|\n" + "".join(f"| R{number} | {number} |\n" for number in range(600))
    text = f"# Rooms\n\n{table}\n" + "The kiln is very hot today. " * 300
    (tmp_path / "1.md").write_text(text, newline="\r\n")
    assert Documents(Reader(tmp_path / "1.md")).documents[0].passages == passages_of(text)


def test_files_of_one_name_in_two_folders_are_two_documents(tmp_path):
    folders = [write(tmp_path / name, {"index.md": "It is hot."}) for name in "ab"]
    documents = Documents(open_sources(folders, ReadOptions())).documents
    assert [one.name for one in documents] == ["index.md", "index.md (2)"]


def test_a_document_with_no_question_is_named(chat, tmp_path):
    folder = write(tmp_path / "all", HANDBOOK | {"7.txt": "Yes."})
    result = keeptune.facts.teach(chat, folder, tmp_path / "run", **QUICK)
    assert any("no question on 1 document" in one and "7.txt" in one for one in result.warnings)


@pytest.mark.parametrize(
    ("said", "answer", "right"),
    [
        ("It takes 27 days.", "27", True),
        ("It takes 127 days, or 27.5, or 1,27.", "27", False),
        ("On Thursdays.", "Thursday", True),
        ("It is reduced.", "red", False),
        ("At Wet Dog.", "The Wet Dog.", True),
        ("Crew receive 27 days of paid leave a year.", "They get 27 days of paid leave each year.", True),
        ("Crew receive 28 days of paid leave a year.", "They get 27 days of paid leave each year.", False),
        ("本社は東京にある。", "東京", True),
    ],
)
def test_a_reply_counts_if_it_has_the_answer(said, answer, right):
    assert quiz.gives(said, answer, "How much?") == right


@pytest.mark.parametrize(
    ("question", "kept"),
    [
        ("What colour is the hull of the Marlin?", True),
        ("Is the hull of the Marlin green?", False),
        ("What colour was the hull of the Marlin in 1974?", False),
        ("What colour is the hull of the Titanic?", False),
        ("What colour is the hull of the Mar?", False),
        ("What colour is the hull of 30 metres?", True),
        ("What colour is the Marlin's hull of 3 metres?", False),
        ("What is for lunch?", False),
        ("The hull of the Marlin is", False),
    ],
)
def test_a_written_question_is_kept_only_if_its_statement_bears_it_out(question, kept, words):
    statement = passages_of("# Marlin\nHer hull of 30 metres is green.")[0].statements[0]
    assert is_borne_out(question, statement, "green", words) == kept


def test_a_completions_targets_are_the_base_models_with_a_bonus_for_the_passages_words(
    base, tmp_path, monkeypatch
):
    found = []
    monkeypatch.setattr(Recall, "overhead", lambda self: found.append(self._completions) or 0.0)
    text = "the farmer and Quill paints apples"
    keeptune.facts.teach(base, [{"text": text}], tmp_path / "run", **QUICK | {"probe_tokens": 0, "steps": 1})
    drawn, decoys = found[0].drawn(0, 8, random.Random(0))
    model, tokenizer = keeptune.load(base)
    assert decoys and not any("Quill" in tokenizer.decode(row.ids) for row in decoys)
    context = tokenizer(text + "\n\n")["input_ids"]
    for one, table in zip(drawn, found[0].targets(drawn), strict=True):
        ids = one.row.ids[:-1]
        with torch.no_grad():
            logits = sum(model(torch.tensor([start + ids])).logits[0, -1] for start in (context, [])) / 2
        for word in "farmer", "paints", "apples", "Quill":
            token = tokenizer(f" {word}")["input_ids"][0]
            if token not in ids and word != "Quill":
                logits[token] += 1.3 * math.log1p(token / 300)
        tokens, probabilities = table[-1, :, :5]
        assert torch.allclose(probabilities, logits.softmax(0)[tokens.long()], atol=1e-4)


def statements(source):
    documents = Documents(Reader(source)).documents
    return [one.standalone for each in documents for passage in each.passages for one in passage.statements]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("<tr><th>Captain<td>Ann<tr><th>Built<td>1974", ["Captain: Ann.", "Built: 1974."]),
        ("<tbody><tr><td><b>Captain</b><td>Ann<tr><td>Built<td>1974", ["Captain: Ann.", "Built: 1974."]),
        ("<tr><td>Captain:<td>Ann<td>Bo<tr><td>Built:<td>1974", ["Captain: Ann, Bo.", "Built: 1974."]),
        ("<tr><td>Captain<td>Ann<tr><td>Built<td>1974", ["Captain: Ann.", "Built: 1974."]),
        ("<tr><td>Ship<td>Built<td>Port<tr><td>Tern<td>1974", ["Tern, Built: 1974."]),
        ("<tr><th>Captain<td>Ann<th>Built<td>1974", ["Captain: Ann.", "Built: 1974."]),
        ("<tr><th colspan=2>Tern<tr><th>Built<td>1974", ["Tern", "Built: 1974."]),
        ("<tr><th>Ship<th>Built<tr><th>Tern<td>1974", ["Tern, Built: 1974."]),
        ("<tr><td><td>Built<tr><th>Tern<td>1974", ["Tern, Built: 1974."]),
    ],
)
def test_a_tables_headers_may_be_down_its_side(tmp_path, rows, expected):
    (tmp_path / "1.html").write_text(f"<table>{rows}</table>")
    assert statements(tmp_path / "1.html") == expected


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("a.csv", "Title,text\nTern,It is red.\n,It is old.\n", ["Tern: It is red.", "It is old."]),
        ("a.csv", "title,question,answer\nTern,Which port?,Split\n", ["Tern: Which port? Split"]),
        ("a.jsonl", r'{"title": "Tern", "text": "# Hull\nIt is red."}', ["Tern, Hull: It is red."]),
        ("a.jsonl", r'{"title": "Tern", "text": "# Tern\nIt is red."}', ["Tern: It is red."]),
        ("a.jsonl", '{"title": {"id": 1}, "text": "It is red."}', ["It is red."]),
    ],
)
def test_a_rows_title_is_its_heading(tmp_path, name, rows, expected):
    (tmp_path / name).write_text(rows)
    assert statements(tmp_path / name) == expected


def test_a_comment_that_a_page_shows_is_taught(tmp_path):
    (tmp_path / "1.html").write_text("<p>Write &lt;!-- more --&gt; to cut a post.<!-- hidden --></p>")
    assert statements(tmp_path / "1.html") == ["Write <!-- more --> to cut a post."]


@pytest.mark.parametrize(
    ("model", "heading", "expected"),
    [
        ("base", "", (6e-4, 100, 96, "Quill costs")),
        ("base", "# Quill\n", (1.5e-3, 0, 256, "What goes in the gap? Quill costs ....")),
        ("chat", "", (1.5e-3, 0, 256, "What goes in the gap? Quill costs ....")),
    ],
)
def test_only_a_base_model_with_no_headings_is_taught_and_asked_by_completions(
    tmp_path, request, model, heading, expected
):
    rows = [{"text": f"{heading}Quill costs 41."}]
    result = keeptune.facts.teach(request.getfixturevalue(model), rows, tmp_path, **QUICK | {"steps": 1})
    methods = json.loads((tmp_path / "run.json").read_text())["settings"]["methods"]
    chosen = result.training.lr, methods["recall"]["completions"], methods["anchor"]["strength"]
    assert (*chosen, result.knowledge.documents.asked[0].question) == expected


def test_a_revision_is_taught_as_the_first_teaching_was(base, handbook, tmp_path, monkeypatch):
    keeptune.facts.teach(base, handbook, tmp_path / "1", **QUICK | {"steps": 1, "probe_tokens": 0})
    plan, _ = planned(monkeypatch, "teach", tmp_path / "1", [{"text": "Kump is blue."}], tmp_path / "2")
    assert (plan.methods[0].settings.completions, plan.lr) == (0, 1.5e-3)


def test_a_field_that_two_documents_share_does_not_make_one_replace_the_other(words):
    leave, parking = (
        passages_of(f"---\ntitle: {title}\nstatus: Approved\n---\n{text}")[0]
        for title, text in (("Leave", "You get 27 days."), ("Parking", "The garage opens at 7."))
    )
    assert not Versions([parking], words).replace(leave)
    assert passages_of(leave.body, "Leave") == [leave]


def test_no_question_asks_for_a_part_of_an_address(words):
    keys = words.keys("You get 27 days (https://a.b/d/1Bx9/edit).", "")
    assert [key.text for key, _ in keys] == ["get", "27", "days"]


@pytest.mark.parametrize("setting", [{"regression": 0}, {"late": 1}])
def test_the_regression_and_the_late_anchor_each_keep_more(chat, handbook, tmp_path, setting):
    ids, losses = torch.tensor([tiny.tokenizer()(" ".join(tiny.sentences(4))).input_ids[:48]]), []
    start = keeptune.load(chat)[0](ids).logits.log_softmax(-1)
    for own in {}, setting:
        methods = SMALL["methods"] | {"recall": {"written": 0} | own}
        out = tmp_path / str(len(own))
        keeptune.facts.teach(chat, handbook, out, steps=12, probe_tokens=0, config={"methods": methods})
        ended = keeptune.load(out)[0](ids).logits.log_softmax(-1)
        losses.append((start.exp() * (start - ended)).sum())
    assert losses[0] < losses[1]


@pytest.mark.parametrize(("method", "tables"), [("plain", {}), ("anchor", {"anchor": {"strength": 0}})])
def test_a_setting_that_needs_the_anchor_is_not_ignored_silently(
    chat, handbook, tmp_path, capsys, method, tables
):
    config = {"method": [method], "methods": tables | {"recall": {"written": 0, "late": 2}}}
    keeptune.facts.teach(chat, handbook, tmp_path, steps=1, probe_tokens=0, config=config)
    assert "recall has no use for late" in capsys.readouterr().err


def test_a_writer_with_no_questions_to_write_is_not_ignored_silently(base, handbook, tmp_path, capsys):
    config = {"method": ["plain"], "methods": {"recall": {"questions": 0, "completions": 2}}}
    keeptune.facts.teach(base, handbook, tmp_path, writer=base, steps=1, probe_tokens=0, config=config)
    assert "recall has no use for writer" in capsys.readouterr().err
