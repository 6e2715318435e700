"""The HTTP server: one module for each protocol, over the one engine."""
