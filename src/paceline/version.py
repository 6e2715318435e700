"""Apart from the package's root, which imports every layer."""

__version__ = "0.1.0"
