"""`keeptune tasks`: one classifier that gains tasks over time."""
