import subprocess
import sys

from reporting import factory
from reporting.reading import printed

from keeptune.reporting.run import side_by_side, summary
from keeptune.runs.records import Budget, Fault


def cells(output, name):
    (line,) = [line for line in output.splitlines() if line.split()[:1] == [name]]
    return " ".join(line.split()[1:])


def test_each_probe_takes_one_line_of_80_columns():
    output = printed(summary(factory.result()))
    assert cells(output, "music") == "3.100 -> 1.700 -1.400 [-1.490, -1.310] -75.3%"
    assert cells(output, "builtin/facts") == "3.100 -> 3.136 +0.036 [-0.004, +0.076] +3.7% 2/1"
    assert cells(output, "builtin/instructions*").endswith("+1.0%")
    assert "* Thin evidence" in output
    assert output.isascii()


def test_order_is_verdict_faults_figures_budget_advice():
    result = factory.result(
        faults=[Fault(kind="adapter", message="The adapter did not load.")],
        budget=Budget(limit=0.025, outcome="over", passed=False, reasons=["Perplexity rose too far."]),
        warnings=["Already printed."],
    )
    output = printed(summary(result))
    verdict = result.verdict
    parts = [verdict.headline, "did not load", "\nmusic", "\ngeneral", "\nbuiltin/prose", "\nall built-in"]
    parts += [verdict.learned, verdict.lost, "Failed, over the limit of 2.5%", "too far", verdict.advice]
    assert sorted(parts, key=output.index) == parts
    assert "Already printed" not in output


def test_no_probes_no_table():
    assert "Probe" not in printed(summary(factory.result(probes={}, builtin=None)))


def test_one_row_has_no_interval():
    result = factory.result(probes={"one": factory.probe(0.5, 0, items=1, thin=True)}, builtin=None)
    assert cells(printed(summary(result)), "one*") == "3.100 -> 3.600 +0.500 [one row] +64.9%"


def test_a_long_name_and_a_ruined_model_leave_the_figures_whole():
    output = printed(summary(factory.result(probes={"n" * 90: factory.probe(40.0)}, builtin=None)))
    assert "3.100 -> 43.100  +40.000 [+39.990, +40.010]  >9999x" in output
    assert "…" not in output


def test_a_narrow_terminal_keeps_names_and_figures():
    output = printed(summary(factory.result()), width=55)
    assert "\ngeneral " in output
    assert "-75.3%" in output
    assert "…" not in output


def test_markup_and_escapes_are_shown_not_obeyed():
    result = factory.saturated("[/b]:cat:\x1b[2J").result
    for renderable in summary(result), side_by_side({"[/b]\x1b[2J": result}):
        output = printed(renderable, force_terminal=True)
        assert "\x1b[2J" not in output
        assert "[/b]:cat:\\x1b[2J" in output


def test_side_by_side_sets_learning_beside_forgetting():
    output = printed(side_by_side({"plain": factory.result(0.3), "anchor": factory.result(0.02)}))
    assert cells(output, "music") == "-1.400 +/-0.090 -75.3% -1.400 +/-0.090 -75.3%"
    assert cells(output, "general") == "+0.300 +/-0.006 +35.0% +0.020 +/-0.006 +2.0%"
    assert "\nplain   It learned the new data, but forgot." in output


def test_the_summary_and_the_card_import_nothing_slow():
    code = (
        "import sys, io, rich.console, keeptune.reporting.card as card, keeptune.reporting.run as run;"
        f"result = run.Result.model_validate_json({factory.result().model_dump_json()!r});"
        "rich.console.Console(file=io.StringIO()).print(run.summary(result), card.model_card(result));"
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"matplotlib", "torch", "transformers"} & set(modules.split())
