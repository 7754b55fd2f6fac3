"""Inspect and convert neural-network model files without running their code."""

__version__ = "0.1.0"
