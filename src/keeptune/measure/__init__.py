"""Probes, per-item scores and paired statistics."""
