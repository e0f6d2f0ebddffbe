import pytest
import tiny


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def student(bert):
    """Make one for a method, and teach it the first of `tiny.task`."""
    from keeptune.inputs.rows import Labelled
    from keeptune.jobs.tasks.learning import Student, new_model
    from keeptune.jobs.tasks.models.encoders import load_encoder
    from keeptune.jobs.tasks.rows import Task
    from keeptune.jobs.tasks.settings import TaskSettings, make_method

    def task(number):
        return Task(
            f"t{number}", *([Labelled(**row) for row in tiny.task(number, 16, seed)] for seed in (0, 1))
        )

    def make(spec, tasks=1, own=None, encoder=bert, **changes):
        settings = TaskSettings(**{"epochs": 2, "batch_size": 4, "lr": 1e-2, "width": 40} | changes)
        method, mode = make_method(spec, {spec.partition("@")[0]: own or {}}, None)
        network, tokenizer = load_encoder(str(encoder))
        pupil = Student(new_model(network, method, mode, settings), tokenizer, method, 24, settings)
        pupil.records = [pupil.learn([task(number)]) for number in range(tasks)]
        return pupil

    make.task = task
    return make
