"""What a command exits with, other than 0."""

FAILED = 1
MISUSED = 2
INTERRUPTED = 130
