"""Benchmarks that need more than the package: run them with `./dev race`, or as modules."""
