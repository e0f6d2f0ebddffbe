"""Named cells -> rows: which columns hold what, and how each form becomes a row's content."""
