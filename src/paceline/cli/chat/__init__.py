"""The interactive chat of `paceline run`."""
