"""One encoder that serves many classification tasks."""
