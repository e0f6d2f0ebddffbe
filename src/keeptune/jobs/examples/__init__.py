"""`keeptune examples`: the rows that a model keeps forgetting, never needs, or should not believe."""
