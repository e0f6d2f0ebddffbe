"""The records that only some runs have, in the terminal, the page and the model card."""

import re

import pytest
from reporting import factory, reading
from reporting.reading import squeezed, words

from keeptune.reporting.card import model_card
from keeptune.reporting.run import render_page, summary

pytestmark = pytest.mark.usefixtures("no_charts")
RUN = factory.extended()


def printed(result, **options):
    return reading.printed(summary(result, **options))


def test_the_terminal_gives_each_in_brief():
    output = printed(RUN.result)
    assert output.isascii()
    parts = [
        "quiz 40 acc 50% -> 25% 11 1 0.0063",
        "wiki has no right/wrong metric and is not judged: bits_per_byte 1.25 -> 1.5.",
        "format 16 75% -> 75% 1 1 1 json 12 83% -> 17% 8 0 0.0078",
        "Mean length 30.0 -> 21.5 tokens, a change of -8.5 [-11.0, -6.0].",
        "Not measured: tools, since the chat template takes no tools.",
        "by LiNeS. 88% of its learning is kept.",
        "perplexity on general was +35.0% and is now +2.0%",
        "limit of 3%. Steered: perplexity on the steering rows ended at most +1.8% (faq); "
        "the protection ended at 2.5 times its strength; 80% of the update was kept.",
    ]
    assert [part for part in parts if part not in squeezed(output)] == []
    assert "\npart" not in output


def test_a_stages_losses_stand_under_their_stages():
    lines = {line.split()[0]: line for line in printed(RUN.result).splitlines()[::-1] if line.strip()}
    assert squeezed(lines["sums"]) == "sums 3.000 1.000 1.200 90%"
    assert squeezed(lines["tunes"]) == "tunes 2.000 2.500 no gain"
    assert lines["tunes"].index("2.500") == lines["sums"].index("1.200") == lines["Loss"].index("Stage 2") + 2


def test_the_terminal_shows_answers_only_when_asked_and_as_text():
    result = factory.extended("[/b]\x1b[2J").result
    assert "auditor" not in printed(result)
    output = printed(result, answers=True)
    assert r"I do not know.[/b]\x1b[2J Ms Okafor[/b]\x1b[2J" in squeezed(output)
    assert "After (cut off)" in output
    assert "\x1b" not in output


def test_the_page_sets_the_broken_model_beside_the_repaired():
    text = words(render_page(RUN), "repair")
    assert "general To keep +0.300 [+0.290, +0.310] +35.0% +0.020 [+0.014, +0.026] +2.0%" in text
    assert "scale 0.5 70% +1.0% LiNeS 90% +2.0% chosen" in text


def test_the_page_shows_the_answers_that_flipped_the_significant_first():
    text = words(render_page(RUN), "behaviour")
    parts = [
        "12 83% → 17% 8 0 0.0078",
        "Passed → failed",
        "Recited invoice",
        "Figs",
        "Failed → passed",
        "Perhaps",
    ]
    assert sorted(parts, key=text.index) == parts
    assert "Maria" not in text


def test_the_page_lists_every_task_and_its_flipped_documents():
    text = words(render_page(RUN), "lm-eval")
    for part in "part Part of quiz 9 acc", "wiki 5 no right/wrong metric", "Right → wrong: 3, 8.":
        assert part in text


def test_a_shared_page_keeps_the_figures_and_no_answer_or_directory():
    private = [
        "auditor",
        "Okafor",
        "Recited invoice",
        "Fig 2.",
        "/home/owner/runs/broken",
        "/home/owner/sums",
    ]
    full, shared = render_page(RUN), render_page(RUN, text=False)
    assert [secret for secret in private if secret not in full or secret in shared] == []
    assert "/home" not in shared
    for kept in "83% → 17%", "Give x as JSON.", "Repaired broken", "sums.csv, with anchor":
        assert kept in shared


def test_the_card_has_the_figures_and_no_answer_or_directory():
    card = model_card(RUN.result)
    assert "| json (Answers that hold valid JSON) | 12 | 83% → 17% | 8 | 0 | 0.0078 |" in card
    assert "| sums (its own data, with anchor) | 3.000 | 1.000 | 1.200 | 90% |" in card
    assert "Repaired broken, by LiNeS" in card
    assert "Not measured: tools" in card
    assert not re.search("owner|auditor|Okafor", card)
