"""What `push` returns. It stores nothing."""

from keeptune.runs.records import Record


class Upload(Record):
    repo: str
    url: str
    commit: str
    private: bool
    files: list[str]
    left_out: list[str]  # files in the model's folder that are no part of the model
    removed: list[str]  # files of the model that the repository held before
