"""Runs as little of a project's code as its model needs. `source` and `steps` only parse, and import no torch."""
