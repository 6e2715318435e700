"""The parts of `./dev`. They run before anything is installed: standard library only."""
