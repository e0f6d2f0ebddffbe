"""`tune`, and the commands built on it: `repair` and `demo`."""
