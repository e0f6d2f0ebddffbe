"""The pages and summaries of the `tasks` commands, from results built by hand."""

import re

import pytest
from markupsafe import Markup, escape
from reporting import reading
from reporting.reading import squeezed

from keeptune.jobs.tasks import findings
from keeptune.jobs.tasks.records import Design, Score, Sequence, SequencesResult, TaskRecord, TasksResult
from keeptune.jobs.tasks.report import build_report, render_sequences, render_tasks
from keeptune.jobs.tasks.run import standings

MARKUP = "</table><script>[bold]{{ 7 * 7 }}乐"
WARNING = "Some rows cannot be used."
GATES = "How often the gate is open."
NAMES = ["books", "music", "toys"]


def task(name, **changes):
    score = Score(rows=20, accuracy=0.85, macro_f1=0.8)
    usual = {"labels": ["happy", "cross"], "pairs": False, "rows": 180, "steps": 9, "seconds": 4}
    return TaskRecord(name=name, **usual | {"score": score} | changes)


def model(tasks=None, design=None, **changes):
    tasks = tasks or [
        task("books", free=0.4, score=None),
        task("music", free=0.6, grew=True, draws_on={"books": 0.25}),
        task("toys", free=0.003, draws_on={"books": 0.1, "music": 0.9}),
    ]
    usual = {"model": "org/encoder", "method": "ctr", "reliance": GATES, "warnings": [WARNING]}
    design = Design(encoder="adapter", width=1000, **design or {})
    return TasksResult(settings={"gate": True}, max_length=64, design=design, tasks=tasks, **usual | changes)


def run(method, level=0.8, fall=0.0, seed=0, order=0, names=NAMES, **changes):
    """A task starts at `level`, and loses `fall` a stage. Accuracy is 5 points above macro-F1."""

    def matrix(start):
        size, first = len(names), len(names) - 1 if method.startswith("joint") else 0
        return [
            [start - fall * (i - j) if j <= i >= first else None for j in range(size)] for i in range(size)
        ]

    usual = {"accuracy": matrix(level + 0.05), "macro_f1": matrix(level), "lr": 1e-3, "seconds": 60}
    encoder = method.partition("@")[2] or "adapter"
    return Sequence(method=method, encoder=encoder, order=order, seed=seed, tasks=names, **usual | changes)


def seeds(method, *levels):
    return [run(method, level, seed=seed) for seed, level in enumerate(levels)]


def course(*runs, dev=False, **changes):
    usual = {"model": "org/encoder", "source": "asc", "warnings": [WARNING]}
    return SequencesResult(
        sizes={name: (200, 50 + place) for place, name in enumerate(runs[0].tasks)},
        settings={"epochs": 5, "dev": dev},
        standings=standings(runs),
        runs=runs,
        **usual | changes,
    )


def printed(result):
    text = reading.printed(build_report(result))
    assert "…" not in text, "a column was cut"
    assert WARNING not in text
    return text


def said(result):
    return squeezed(printed(result))


def page(result, text=True):
    return (render_tasks if isinstance(result, TasksResult) else render_sequences)(result, text)


def both(result):
    return said(result), Markup(page(result)).striptags()


def table(html, mark):
    """The cells of the first table whose tag holds `mark`."""
    body = re.search(f"<table[^>]*{mark}.*?<tbody>(.*?)</tbody>", html, re.S)[1]
    return [
        [Markup(cell).striptags() for cell in re.findall(r"<t[hd]\b.*?</t[hd]>", row, re.S)]
        for row in body.split("</tr>")[:-1]
    ]


def test_an_added_task_is_shown_with_the_others_and_the_capacity():
    for text in both(model()):
        assert "Added toys: accuracy 85.0 and macro-F1 80.0 on 20 held-out rows." in text
        assert "180 rows, with 2 labels: happy and cross." in text
        assert "0.3% of the plug-ins' hidden units are free, of 1,000 in each." in text
        assert "They grew to make room for music." in text
    assert "books 2 180 n/a n/a 40.0% music 2 180 85.0 80.0 (grew) 60.0%" in said(model())
    first, second, _ = table(page(model()), "plain")
    assert first[1:] == ["2", "180", "none", "n/a", "n/a", "4 s", "40.0%"]
    assert second[3:] == ["20", "85.0", "80.0", "4 s", "grew 60.0%"]


def test_a_first_task_with_no_score_and_no_masks_claims_nothing():
    for text in both(model([task("books", score=None)])):
        assert "Added books. It has no held-out score." in text
        assert not re.search("free|old tasks|draws on", text, re.I)


@pytest.mark.parametrize(
    ("design", "fixed"),
    [
        ({}, False),
        ({"separate": True}, True),
        ({"masks": True, "routing": "transfer", "strict": True}, True),
        ({"masks": True}, True),
        ({"masks": True, "routing": "dynamic"}, False),
        ({"masks": True, "norms": True}, False),
        ({"masks": True, "attends": True}, False),
    ],
)
def test_it_says_whether_old_tasks_can_have_changed(design, fixed):
    for text in both(model(design=design)):
        assert ("cannot have changed" in text) == fixed
        assert ("not measured" in text) != fixed


@pytest.mark.parametrize(("gate", "labels", "fixed"), [(1, "ab", False), (0, "ab", True), (1, "xy", True)])
def test_it_names_the_old_tasks_that_measured_gates_can_have_changed(gate, labels, fixed):
    tasks = [task("books", labels=[*"ab"]), task("toys", labels=[*labels], draws_on={"books": gate})]
    result = model(tasks, design={"separate": True}).model_copy(update={"settings": {"routing": "measured"}})
    for text in both(result):
        assert ("cannot have changed" in text) == fixed
        assert ("books can have changed" in text) != fixed


def test_what_each_task_draws_on():
    html = page(model())
    rows = [["1 books", "", ""], ["2 music", "0.25", ""], ["3 toys", "0.10", "0.90"]]
    assert table(html, "Draws on") == rows
    assert GATES in html
    assert f"music (0.90) and books (0.10). {GATES}" in said(model())
    assert not any("draws on" in text.lower() for text in both(model(reliance="")))

    shares = [[None] * 3, [0.25, None, None], [0.1, 0.9, None]]
    assert table(page(course(run("ctr", draws_on=shares, reliance=GATES))), "Draws on") == rows
    assert "Draws on" not in page(course(run("naive")))


def test_the_table_of_methods_is_in_points_and_leaves_the_undefined_so():
    result = course(run("joint", 0.9), run("naive", 0.8, fall=0.1), run("separate", 0.75))
    assert [row[:7] for row in table(page(result), "macro_f1")] == [
        ["separate", "80.0", "75.0", "75.0", "0.0", "0.0", "n/a"],
        ["naive", "75.0", "70.0", "80.0", "15.0", "\N{MINUS SIGN}15.0", "+5.0"],
        ["joint upper bound", "95.0", "90.0", "n/a", "n/a", "n/a", "n/a"],
    ]
    assert table(page(result), "accuracy")[1][3] == "85.0"
    assert "naive 75.0 70.0 80.0 15.0 -15.0 +5.0 joint* 95.0 90.0 n/a n/a n/a n/a" in said(result)
    for text in both(result):
        assert "the mean over j < T of the best score before T, minus R[T][j]" in text
        assert "Forward transfer needs" not in text


def test_intervals_are_shown_and_only_they_earn_a_colour():
    result = course(*seeds("ctr", 0.79, 0.8, 0.81), run("naive", fall=0.1), run("separate", 0.7))
    html = page(result)
    assert table(html, "macro_f1")[0][2] == "80.0 [77.5, 82.5]"  # t is 4.303, and the error 0.577
    assert "3 runs +/-2.5 +/-2.5 +/-2.5 +/-0.0 +/-0.0 +/-2.5" in said(result)
    assert set(re.findall(r'<b class="(\w+)">(.*?)</b>', html)) == {("good", "+10.0")}


AHEAD = seeds("ctr", 0.79, 0.8, 0.81)
BEHIND = seeds("naive", 0.59, 0.6, 0.61)


@pytest.mark.parametrize(
    ("runs", "headline", "reason"),
    [
        ([*BEHIND, *AHEAD, run("joint@full", 0.9)], "ctr has clearly the highest", "not a rival"),
        ([run("ctr"), run("naive", 0.2)], "No clear winner: ctr has", "Each method ran once"),
        ([*AHEAD, run("naive", 0.2)], "No clear winner: ctr has", "naive ran once"),
        ([run("ctr"), *BEHIND], "No clear winner: ctr has", "ctr ran once"),
        ([*AHEAD, *BEHIND, *seeds("l2", 0.3, 0.5, 0.7)], "No clear winner", "ctr overlaps that of l2."),
        ([*seeds("separate", 0.7, 0.7), *BEHIND], "No clear winner", "separate scored the same"),
        ([run("ctr"), run("hat")], "No clear winner: ctr and hat share", "ran once"),
        ([run("ctr", fall=0.02), run("joint")], "ctr ends with a macro-F1 of 78.0.", "80.0 on average"),
        ([run("joint")], "joint, an upper bound", "No method learned tasks in turn"),
        ([run("ctr"), run("hat", 0.7, accuracy=run("", 0.9).accuracy)], "No clear", "By accuracy, hat"),
    ],
)
def test_the_headline_claims_no_more_than_the_runs_show(runs, headline, reason):
    result = course(*runs)
    assert findings.headline(result).startswith(headline)
    assert all(headline in text and reason in text for text in both(result))


@pytest.mark.parametrize(
    ("runs", "note"),
    [
        ([run("ewc@frozen"), run("separate")], "Add --method separate@frozen."),
        ([run("ctr", names=["books"])], "With one task"),
        ([run("ctr"), run("ctr", 0.7, order=1)], "the order of the tasks only"),
        ([*AHEAD, run("naive")], "not all run on the same orders"),
        ([run("lamol")], "a language model of its own"),
    ],
)
def test_caveats_appear_where_they_apply(runs, note):
    assert all(note in text for text in both(course(*runs)))
    assert findings.caveats(course(*AHEAD, *seeds("separate", 0.5, 0.6, 0.7))) == []


def test_validation_rows_are_not_called_test_rows():
    for text in both(course(run("ctr"), dev=True)):
        assert "80.0 on validation rows." in text
        assert "test rows" not in text.lower()
    assert "each trained on 200 rows and scored on 50 to 52 test rows" in said(course(run("ctr")))


def test_a_heat_map_follows_each_task_in_its_runs_order():
    html = page(course(run("naive", fall=0.125), run("naive", order=1, names=NAMES[::-1])))
    shown, folded = html.split('id="stages"')[1].split("<details>")
    assert table(shown, "Macro-F1") == [
        ["1 books", "80.0", "67.5", "55.0"],
        ["2 music", "", "80.0", "67.5"],
        ["3 toys", "", "", "80.0"],
    ]
    assert table(shown, "Accuracy")[0] == ["1 books", "85.0", "72.5", "60.0"]
    assert '<td class="own" style="--share: 0.60">80.0</td><td style="--share: 0.35">67.5' in shown
    assert "Order 2, seed 0" in folded
    assert table(folded, "Macro-F1")[0] == ["1 toys", "80.0", "80.0", "80.0"]
    assert table(page(course(run("joint", 0.95))), "Accuracy")[0] == ["1 books", "100.0"]


def test_a_page_to_share_has_no_paths_warnings_or_labels():
    private = "/home/ann/encoder"
    for result in model(model=private), course(run("ctr"), model=private, source="/home/ann/reviews"):
        assert private in page(result)
        assert WARNING in page(result)
        assert not re.search(f"/ann|{WARNING}|happy", page(result, text=False))


def test_users_text_stays_text():
    tasks = [task(MARKUP, grew=True), task("\x1b[2J", labels=[MARKUP, "b"], draws_on={MARKUP: 1}, free=0)]
    added = model(tasks, model=MARKUP, warnings=[MARKUP])
    for result in added, course(run(MARKUP, names=[MARKUP, "\x1b[2J"]), source=MARKUP):
        assert escape(MARKUP) in page(result)
        assert not re.search("<script|\x1b", page(result) + printed(result).replace("<script", ""))
        assert "[bold]" in "".join(printed(result).split())


def test_long_names_and_wide_intervals_fit_in_80_columns():
    names = [f"{'reviews-of-household-goods-' * 3}{place}" for place in range(19)]
    added = model([task(name, rows=1_000_000, free=1, grew=True) for name in names])
    assert printed(added).count("1,000,000      85.0      80.0  (grew) 100.0%") == 19
    wide = course(*seeds("separate@frozen", 0.1, 0.9), *seeds("chained@frozen", 0.1, 0.9))
    assert "separate@frozen 55.0 50.0 50.0 0.0 0.0 n/a 2 runs +/-508.2" in said(wide)
