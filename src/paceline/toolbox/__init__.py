"""Tools that measure models, or make files of them."""
