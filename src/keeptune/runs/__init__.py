"""The run folder, its records and format version, the cache, and atomic writes."""
