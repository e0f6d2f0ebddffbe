"""Keyed randomness: a draw depends on what it is for, never on the draws made before it.

That is what lets a resumed run equal an unbroken one without storing any generator's state.
"""

import hashlib
import json


def keyed_seed(*key: int | str) -> int:
    """A 63-bit seed that is the same for the same key in every process."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def short_hash(value: object) -> str:
    """Stored stages and arms are named by it, so it must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
