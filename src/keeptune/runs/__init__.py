"""The run folder: its records, its format version and atomic writes."""
