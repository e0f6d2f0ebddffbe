"""`cache`: what the cache holds, and clearing it."""
