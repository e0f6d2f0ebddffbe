import gc

import pytest

from keeptune.measure.probes import builtin_probes


@pytest.fixture
def small_builtin(monkeypatch):
    """For tests that read their own probe whole: the built-in ones would take most of the time."""
    monkeypatch.setattr(
        "keeptune.jobs.check.run.builtin_probes",
        lambda encoder, context_length, _tokens: builtin_probes(encoder, context_length, 600),
    )


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    """`check` collects garbage between its models, which takes longer than scoring a tiny one."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
