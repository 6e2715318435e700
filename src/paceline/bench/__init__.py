"""Measuring a model on this machine: what `paceline bench` prints."""
