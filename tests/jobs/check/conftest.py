import pytest

from keeptune.measure.probes import builtin_probes


@pytest.fixture
def small_builtin(monkeypatch):
    """For tests that read their own probe whole: the built-in ones would take most of the time."""
    monkeypatch.setattr(
        "keeptune.jobs.check.run.builtin_probes",
        lambda encoder, context_length, _tokens: builtin_probes(encoder, context_length, 600),
    )
