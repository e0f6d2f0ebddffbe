"""`keeptune cache`: what the cache holds, and emptying it."""

from keeptune.runs.cache import cache_folder, entries, kept_files, shrink, size_limit, size_of
from keeptune.runs.records import Record


class CacheUse(Record):
    """Sizes are in bytes."""

    folder: str
    entries: int
    size: int
    limit: int
    kept_size: int  # of the rows and paths that run folders left here; the limit does not count them


def cache(*, clear: bool = False, forget_rows: bool = False) -> CacheUse:
    """What the cache holds, after deleting whatever is asked for.

    `clear` deletes what can be computed again and is not in use. `forget_rows` deletes that too, since it
    can give rows away, and the rows and paths that were kept for later stages, which then need the data.
    """
    limit = size_limit()
    if clear or forget_rows:
        shrink(0)
    for file in kept_files() if forget_rows else ():
        file.unlink(missing_ok=True)
    present = entries()
    return CacheUse(
        folder=str(cache_folder()),
        entries=len(present),
        size=sum(entry.size for entry in present),
        limit=limit,
        kept_size=sum(map(size_of, kept_files())),
    )
