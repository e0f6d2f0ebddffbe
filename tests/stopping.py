"""Running a job that is stopped at its first checkpoint, and started again."""

import pytest

from keeptune.train import loop


def stop_at_checkpoint(monkeypatch, job):
    save = loop.save_checkpoint

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "save_checkpoint", save_and_stop)
        job()


def interrupted(monkeypatch, job):
    stop_at_checkpoint(monkeypatch, job)
    return job()
