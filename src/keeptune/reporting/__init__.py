"""One report model with its renderers, and the report and model card of a run."""
