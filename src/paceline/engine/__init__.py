"""The one decode loop. Plain decoding is its empty draft."""
