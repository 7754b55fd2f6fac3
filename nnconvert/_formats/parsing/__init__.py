"""Bounded building blocks that several readers share."""
