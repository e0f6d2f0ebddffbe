from reporting import factory
from reporting.factory import fact, item

from keeptune.reporting.quotes import flips, most_changed
from keeptune.runs.records import RunData


def holding(*items):
    return RunData(result=factory.result(), items=list(items))


def test_rows_are_ranked_by_total_change_within_their_role():
    run_data = holding(
        item("general", 1, list("ab"), [1], [3]),
        item("general", 2, list("abcd"), [1, 1, 1], [2, 2, 2]),
        item("general", 3, list("ab"), [1], [0.5]),
        item("general", 4, list("a"), [], []),
        item("music", 5, list("ab"), [1], [9]),
        item("music", 6, list("ab"), [4], [1]),
    )
    assert [row.line for row in most_changed(run_data, "keep", 6)] == [2, 1]
    assert [row.line for row in most_changed(run_data, "learn", 6)] == [6]


def test_one_probe_does_not_take_every_place():
    worst = [item("general", line, list("ab"), [1], [9]) for line in range(10)]
    rows = most_changed(holding(*worst, item("builtin/code", 1, list("ab"), [1], [2])), "keep", 4)
    assert [row.probe for row in rows] == ["general", "general", "builtin/code"]


def test_a_character_split_over_tokens_carries_the_loss_of_them_all():
    run_data = holding(item("general", 1, ["Q:", "", "", "猫", "!", ""], [1, 2, 3, 4, 5], [2, 3, 4, 3.4, 5]))
    (row,) = most_changed(run_data, "keep", 1)
    assert [(token.text, token.scored, token.before, token.shade) for token in row.tokens] == [
        ("Q:", False, 0, 0),
        ("猫", True, 6, 4),
        ("!", True, 4, -2),
        ("\N{REPLACEMENT CHARACTER}", True, 5, 0),
    ]


def test_a_long_row_is_shown_where_it_changed():
    pieces, after = ["."] * 2000, [1.0] * 2000
    pieces[1200], after[1200] = "here", 9.0
    (row,) = most_changed(holding(item("general", 1, pieces, [1.0] * 2000, after)), "keep", 1)
    assert "here" in [token.text for token in row.tokens]
    assert len(row.tokens) < 200
    assert (row.cut_start, row.cut_end, row.scored) == (True, True, 2000)


def test_flips_are_kept_apart():
    run_data = factory.run_data()
    assert [flip.expected for flip in flips(run_data, "keep", now_right=False)] == [
        "Canberra",
        "Au",
        "marmalade",
    ]
    assert [flip.expected for flip in flips(run_data, "keep", now_right=True)] == ["Jupiter"]


def test_a_system_message_shared_by_all_prompts_is_not_repeated():
    run_data = holding(
        fact("general", 1, "Be helpful.\nWhat is 2+2?\nAnswer:", "4", "4", "5"),
        fact("general", 2, "Be helpful.\nWhat is 3+3?\nAnswer:", "6", "6", "6"),
    )
    assert [flip.prompt for flip in flips(run_data, "keep", now_right=False)] == ["What is 2+2?\nAnswer:"]
