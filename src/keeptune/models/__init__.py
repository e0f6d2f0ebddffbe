"""Loading, placing, running, sampling and exporting models."""
