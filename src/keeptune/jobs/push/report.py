"""What `push` prints."""

from keeptune.errors import listed
from keeptune.jobs.push.records import Upload
from keeptune.reporting.blocks import Pairs
from keeptune.reporting.report import Report


def build_report(upload: Upload) -> Report:
    files = {"Uploaded": upload.files, "Left out": upload.left_out, "Removed": upload.removed}
    rows = [(label, listed(names, 12)) for label, names in files.items() if names]
    return Report(
        f"Pushed to {upload.repo}, which is {'private' if upload.private else 'public'}.",
        body=Pairs([*rows, ("Commit", upload.commit)]),
        postscript=upload.url,
    )
