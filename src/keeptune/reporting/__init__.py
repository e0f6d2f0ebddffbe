"""From the records of a run to a terminal summary, an HTML page and a model card."""
