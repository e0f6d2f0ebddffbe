import csv
import io
import json
import re
import shlex
import shutil
from collections import Counter
from types import SimpleNamespace
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
import tiny
from reporting import factory
from rich.console import Console

import keeptune
from keeptune import methods
from keeptune.jobs.sweep import runner
from keeptune.jobs.sweep.frontier import Point, frontier_chart
from keeptune.jobs.sweep.plan import FEWEST_STEPS, plan_arms, read_request, steps_that_fit, tables_of
from keeptune.jobs.sweep.records import Arm, Change, Pilot
from keeptune.jobs.sweep.report import build_report, render_sweep, results_csv
from keeptune.jobs.sweep.selection import recommend, with_figures, with_frontier
from keeptune.reporting.formats import undominated

pytestmark = pytest.mark.usefixtures("no_charts")
MINUTE = 60  # what every call of `tune` takes on the fake clock, the pilot included
SMALL = tiny.QUICK | {"probe_tokens": 100, "text": False}


class DecaySettings(keeptune.MethodSettings):
    strength: float = 1.0
    note: str = ""


class Decay(keeptune.Method):
    name = "decay"
    Settings = DecaySettings
    sweep = ({"strength": 0.5}, {"strength": 2.0})

    def extra_losses(self, step, model):
        yield self.settings.strength * sum(weight.square().mean() for weight in model.parameters())


class Idle(keeptune.Method):
    name = "idle"


class Refusing(keeptune.Method):
    name = "refusing"

    def prepare(self, model, stage):
        raise keeptune.InputError("It needs another model.")


class Exploding(keeptune.Method):
    name = "exploding"

    def scale_losses(self, step, batch, prediction):
        return prediction.losses / 0


def set_up(patch):
    """Register the methods above, and make the clock move only when `tune` is called."""
    for method in Decay, Idle, Refusing, Exploding:
        patch.setitem(methods._BUILT_IN, method.name, method)
    state = SimpleNamespace(calls=[], before=lambda name: None)

    def tune(model, data, out, **arguments):
        state.calls.append(out.name)
        state.before(out.name)
        return keeptune.tune(model, data, out, **arguments)

    patch.setattr(runner, "tune", tune)
    patch.setattr(runner, "monotonic", lambda: MINUTE * len(state.calls))
    return state


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("keeptune.jobs.sweep.run.render_sweep", lambda *_, **__: "")  # redrawn after each arm
    return set_up(monkeypatch)


@pytest.fixture(scope="module")
def swept(tmp_path_factory, base, new_file, old_file):
    """A sweep with time for its pilot and three arms. Do not change it."""
    out = tmp_path_factory.mktemp("swept") / "sweep"
    arguments = SMALL | {"method": "decay", "eval_keep": old_file, "time": "4m30s"}
    with pytest.MonkeyPatch.context() as patch:
        set_up(patch)
        result = keeptune.sweep(base, new_file, out, **arguments)
    return SimpleNamespace(out=out, result=result, arguments=arguments)


@pytest.fixture
def again(swept, tmp_path, base, new_file, clock):
    shutil.copytree(swept.out, tmp_path / "sweep")

    def run(data=new_file, **changes):
        return keeptune.sweep(base, data, tmp_path / "sweep", **swept.arguments | changes)

    return run


def arm(method, learning, forgetting, margin=0.001, budget=None, lr=1e-3):
    def estimate(probe, value):
        return Change(probe=probe, value=value, interval=(value - margin, value + margin))

    return Arm(
        name=f"{method}-{lr}",
        method=method,
        lr=lr,
        status="done",
        budget=budget,
        learning=estimate("new", learning),
        forgetting=estimate("old", forgetting),
    )


def advise(arms, limit=None, strict=False):
    return recommend(arms, limit, strict, lambda chosen: chosen.name)


def test_no_method_is_tried_twice_before_all_once_or_more_often_than_plain(clock):
    stacks = ["plain", "decay", "idle", "idle+decay"]
    arms = plan_arms(stacks, 3e-3, {})
    assert [(one.method, one.lr) for one in arms[:4]] == [(stack, 3e-3) for stack in stacks]
    for length in range(1, len(arms) + 1):
        tries = Counter(one.method for one in arms[:length])
        assert tries["plain"] == max(tries.values())
    assert [one.lr for one in arms if one.method == "plain"][:3] == [3e-3, 1e-3, 3e-4]
    grid = {(one.lr, one.varied["decay"]["strength"]) for one in arms if one.method == "idle+decay"}
    assert grid == {(lr, strength) for lr in (1e-3, 3e-3, 9e-3) for strength in (0.5, 2)}


def test_every_registered_method_has_valid_arms_with_names_of_their_own():
    stacks, _ = read_request(None, {"method": "all"})
    arms = plan_arms(stacks, 1e-4, {})
    assert {one.method for one in arms} == set(methods.method_names())
    assert len({one.name for one in arms}) == len(arms)
    assert read_request(None, {})[0][:2] == ["plain", "anchor"]


def test_a_setting_that_the_user_gave_is_not_varied(clock):
    tables = {"decay": {"strength": 7}}
    arms = [one for one in plan_arms(["plain", "decay"], 3e-3, tables) if one.method == "decay"]
    assert [tables_of(one, tables) for one in arms] == [tables] * 3


def test_steps_leave_time_for_three_rounds():
    pilot = Pilot(seconds=60, step_seconds=2, fixed_seconds=20)
    # Three rounds of 100 s + 20 s for plain and twice that for the other, and the pilot.
    assert steps_that_fit(pilot, 1140, methods=2, most=500) == 50
    assert steps_that_fit(pilot, 1140, methods=2, most=30) == 30
    assert steps_that_fit(pilot, 61, methods=2, most=500) == FEWEST_STEPS


def test_the_frontier_keeps_equals_and_drops_what_is_beaten():
    pairs = [(1.0, 0.5), (0.8, 0.1), (0.8, 0.1), (0.8, 0.2), (0.7, 0.1), (0.1, 0.0)]
    assert undominated(pairs) == [True, True, True, False, False, True]


def test_without_a_budget_it_is_least_forgetting_at_nearly_the_best_learning():
    arms = [arm("plain", 1.0, 0.5), arm("a", 0.96, 0.1), arm("b", 0.94, 0.0), arm("c", 0.97, 0.2)]
    advice = advise(arms)
    assert (advice.arm, advice.ties, advice.within_budget) == (arms[1].name, [], None)
    assert "95%" in advice.reason and "plain (lr=0.001) learned 1.000" in advice.reason
    assert "same probes" in advice.caveats[-1]
    assert advise([arm("plain", -0.1, 0.0)]) is None
    assert "not compared with e" in advise([*arms, Arm(name="e", method="e", lr=1)]).caveats[0]

    mute = arms[1].model_copy(update={"fell": ["accuracy on faq fell from 90% to 10%"]})
    assert advise([arms[0], mute]).caveats[0] == "In this arm, accuracy on faq fell from 90% to 10%."

    close = advise([*arms, arm("d", 0.99, 0.12, margin=0.03)])
    assert close.ties == ["d-0.001"]
    assert "cannot separate it from d (lr=0.001)" in close.caveats[0]


def test_arms_are_ranked_by_their_answers_where_they_have_a_task_score(swept):
    def measured(method, right, spilled, forgetting, loss_fall):
        result = factory.chatting(spilled, 60, forgetting).result
        probes = result.probes | {"music": factory.probe(-loss_fall, role="learn")}
        result = result.model_copy(update={"task": factory.task(right), "probes": probes})
        return with_figures(Arm(name=method, method=method, lr=1e-3, status="done"), result, None, False)

    # The first has the lowest loss, and the second the lowest perplexity on what is to be kept.
    arms = [
        measured("lines", 20, 0, 0.002, 3),
        measured("plain", 39, 80, 0.001, 2),
        measured("anchor", 38, 0, 0.01, 1),
    ]
    advice = advise(arms)
    assert advice.arm == "anchor"
    assert "scored 95% exactly right, with spill-over 0%" in advice.reason

    sweep = swept.result.model_copy(update={"arms": arms, "recommendation": advice})
    console = Console(file=io.StringIO(), width=80)
    console.print(build_report(sweep))
    rows = re.findall(r"(\w+) \(lr=0.001\) +(\d+%) +(\d+%)", console.file.getvalue())
    assert rows == [("plain", "98%", "50%"), ("anchor", "95%", "0%"), ("lines", "50%", "0%")]
    assert results_csv(sweep).splitlines()[2].endswith("exact,0.975,0.5")
    assert "rise of the task score" in render_sweep(sweep)


def test_with_a_budget_it_is_most_learning_within_it():
    over, unsure = arm("plain", 1.0, 0.5, budget="over"), arm("a", 0.9, 0.019, budget="inconclusive")
    arms = [over, unsure, arm("b", 0.5, 0.0, budget="within"), arm("c", 0.6, 0.01, budget="within")]
    assert (advise(arms, 0.02).arm, advise(arms, 0.02, strict=True).arm) == ("a-0.001", "c-0.001")
    assert any("inconclusive" in caveat for caveat in advise(arms, 0.02).caveats)
    nearest = advise([over, arm("a", 0.2, 0.1, budget="over")], 0.02)
    assert (nearest.arm, nearest.within_budget) == ("a-0.001", False)


def test_arms_are_ordinary_runs_that_differ_only_as_named(swept):
    result = swept.result
    done = result.with_status("done")
    assert [one.label for one in done] == [
        "plain (lr=0.003)",
        "decay (lr=0.003, strength=0.5)",
        "plain (lr=0.001)",
    ]
    assert ([one.seconds for one in done], result.seconds) == ([MINUTE] * 3, 4 * MINUTE)
    assert len(result.with_status("not run")) == 9
    assert "9 arms of 12 did not run" in result.notes[0] and "--time 1" in result.notes[0]

    shared = []
    for one in done:
        folder = swept.out / "arms" / one.name
        manifest, stored = (json.loads((folder / name).read_text()) for name in ("run.json", "result.json"))
        settings = manifest["settings"]
        assert (settings.pop("lr"), settings.pop("method")) == (one.lr, [one.method])
        assert settings.pop("methods")[one.method].get("strength") == (0.5 if one.varied else None)
        shared.append((settings, [probe["loss_before"] for probe in stored["probes"].values()]))
        held, kept = stored["probes"]["held-out"], (stored["probes"]["old"], stored["builtin"])
        assert one.learning.value == held["loss_before"] - held["loss_after"]
        assert one.learning.interval == (-held["change_interval"][1], -held["change_interval"][0])
        assert one.forgetting.value in [probe["loss_after"] - probe["loss_before"] for probe in kept]
    assert shared[0] == shared[1] == shared[2]
    assert [str(path) for path in swept.out.rglob("model")] == [result.recommendation.model]


def test_the_page_links_to_the_arms_and_the_table_lists_them_all(swept, cli, tmp_path):
    page = (swept.out / "report.html").read_text()
    links = [part.partition('"')[0] for part in page.split('<a href="')[1:]]
    assert len(links) == 3 and all((swept.out / unquote(link)).is_file() for link in links)
    assert str(swept.out.parent.parent) not in page  # the sweep was made with --no-text
    rows = list(csv.DictReader((swept.out / "results.csv").read_text().splitlines()))
    assert [(row["arm"], row["status"]) for row in rows] == [(a.name, a.status) for a in swept.result.arms]
    assert float(rows[0]["learning"]) == swept.result.arms[0].learning.value

    code, out, _ = cli("report", swept.out, "--out", tmp_path / "again.html")
    assert (code, (tmp_path / "again.html").read_text()) == (0, page)
    assert out.splitlines()[-1] == swept.result.recommendation.command
    assert "Not run" in out


def test_more_time_or_methods_add_arms_and_repeat_none(swept, again, clock):
    assert again().arms == swept.result.arms
    assert clock.calls == []
    result = again(method="idle", time="6m30s")
    assert clock.calls == ["idle-lr0.003", result.arms[4].name]
    assert [one.method for one in result.with_status("done")] == ["plain", "decay", "idle", "plain", "decay"]


def test_other_changes_are_refused(again, clock, old_file, tmp_path):
    before = (tmp_path / "sweep" / "run.json").read_text()
    for changes, difference in [
        ({"seed": 1}, "seed was not set, now 1"),
        ({"data": old_file}, "the data has changed"),
        ({"config": {"methods": {"decay": {"strength": 3}}}}, "methods.decay was not set"),
    ]:
        with pytest.raises(keeptune.InputError, match=difference):
            again(time="1h", **changes)
    assert (clock.calls, (tmp_path / "sweep" / "run.json").read_text()) == ([], before)


def test_a_budget_judges_the_arms_and_is_not_given_to_them(again, clock, tmp_path):
    assert again(budget="0%").recommendation.within_budget is False
    assert list((tmp_path / "sweep").glob("arms/*/model"))
    result = again(budget="100000%", time="5m")
    best = max(result.with_status("done"), key=lambda one: one.learning.value)
    assert (result.recommended, result.recommendation.within_budget) == (best, True)
    assert "--budget" not in result.recommendation.command
    (added,) = clock.calls
    assert json.loads((tmp_path / "sweep" / "arms" / added / "result.json").read_text())["budget"] is None


def test_an_interrupted_arm_resumes_and_its_time_counts(again, clock):
    def interrupt(name):
        raise KeyboardInterrupt

    clock.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        again(time="5m")
    clock.before = lambda name: None
    result = again(time="5m")
    assert clock.calls == [result.arms[3].name] * 2
    assert (result.arms[3].status, result.arms[3].seconds) == ("done", 2 * MINUTE)


def test_failed_arms_are_listed_and_only_chance_failures_are_tried_again(again, clock, tmp_path):
    def run_out_of_memory(name):
        if name.startswith("idle"):
            raise keeptune.RunError("Out of memory.") from MemoryError()

    clock.before = run_out_of_memory
    errors = {
        one.method: one.error
        for one in again(method=["refusing", "exploding", "idle"], time="8m").with_status("failed")
    }
    assert "another model" in errors["refusing"] and "not finite" in errors["exploding"]
    keeptune.report(tmp_path / "sweep")
    assert "refusing (lr=0.003)" in (tmp_path / "sweep" / "report.html").read_text()

    clock.before = lambda name: None
    result = again(time="9m30s")
    assert clock.calls[4:] == ["idle-lr0.003"]
    assert [one.method for one in result.with_status("failed")] == ["refusing", "exploding"]


def test_the_printed_command_trains_the_recommended_model(
    cli, clock, monkeypatch, tmp_path, base, new_file, old_file
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(new_file, "it's $new.jsonl")
    monkeypatch.setattr("keeptune.jobs.sweep.run.plan_arms", lambda *given: plan_arms(*given)[1:])
    (tmp_path / "rare.toml").write_text('seed = 3\n[methods.decay]\nnote = "a \\"b\\" \\\\ \\n \\u007f 😀"\n')
    flags = "--method decay+idle --time 1s --lr 3e-3 --max-length 32 --probe-tokens 100 --config rare.toml"
    command = "sweep", base, "it's $new.jsonl", "--out", "my sweep", "--eval-keep", f"a b={old_file}"
    code, out, _ = cli(*command, *flags.split())
    assert code == 0
    result = keeptune.report("my sweep")
    # With no time at all: one arm, of the fewest steps, and it says so.
    assert (len(result.with_status("done")), result.shared.steps) == (1, FEWEST_STEPS)
    assert f"{FEWEST_STEPS} steps" in result.notes[0] and "first arm always runs" in result.notes[-1]

    program, *words = shlex.split(out.splitlines()[-1])
    assert (program, cli(*words)[0]) == ("keeptune", 0)
    runs = (
        tmp_path / words[words.index("--out") + 1],
        tmp_path / "my sweep" / "arms" / result.recommended.name,
    )
    assert tiny.same_weights(*runs)
    printed, original = (json.loads((run / "run.json").read_text()) for run in runs)
    assert (printed["settings"]["methods"], printed["inputs"]) == (
        original["settings"]["methods"],
        original["inputs"],
    )
    assert cli(*command, *flags.split(), "--budget", "0%", "--json")[0] == 1


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--time 30", "like 90s, 30m"),
        ("--time 0m", "above zero"),
        ("--method ancor", "Choose from"),
        ("--method plain+anchor", "cannot stack"),
        ("--probe-tokens 0", "Leave it out"),
        ("--method plain --anchor-data x.txt", "add --method anchor"),
    ],
)
def test_bad_requests_leave_nothing_behind(flags, cure, cli, tmp_path, base, new_file):
    code, _, errors = cli("sweep", base, new_file, "--out", tmp_path / "out", *flags.split())
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert cure in errors


def test_a_newer_format_is_refused(again, tmp_path):
    stored = tmp_path / "sweep" / "result.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"format": 99}))
    with pytest.raises(keeptune.InputError, match="Upgrade keeptune"):
        keeptune.report(tmp_path / "sweep")


def test_users_text_stays_text(swept):
    text = "=1+1 <script>[red]\x1b"
    named = arm("plain", 1.0, -0.5)
    named = named.model_copy(update={"forgetting": named.forgetting.model_copy(update={"probe": text})})
    arms = with_frontier([named, Arm(name="x", method="x", lr=1, status="failed", error=text)])
    result = swept.result.model_copy(update={"arms": arms, "data": text, "recommendation": advise(arms)})

    page = render_sweep(result)
    assert "<script" not in page and page.count("=1+1 &lt;script&gt;[red]\\x1b") >= 4
    first, second = csv.DictReader(io.StringIO(results_csv(result)))
    assert first["forgetting_probe"] == second["error"] == "'=1+1 <script>[red]\\x1b"
    assert first["forgetting"] == "-0.5"
    console = Console(file=io.StringIO(), width=300)
    console.print(build_report(result))
    assert console.file.getvalue().count("=1+1 <script>[red]\\x1b") == 2


def test_the_stand_alone_chart_names_thirteen_groups_that_all_look_different(tmp_path):
    groups = ["_a $x$ <b>", *(f"method {number}" for number in range(12))]
    points = [Point(name, name, n, (n - 1, n + 1), n / 9, (0, n / 8), 60) for n, name in enumerate(groups)]
    chart = frontier_chart(points, budget=0.02, file=tmp_path / "frontier.svg")
    assert len({(key.colour, key.glyph) for key in chart.legend}) == 13
    texts = {element.text for element in ElementTree.parse(tmp_path / "frontier.svg").iter()}
    assert {*groups, "frontier", "budget of 2%"} <= texts
    assert "currentColor" not in (tmp_path / "frontier.svg").read_text()
    assert "method 1" not in chart.svg
