"""Finds a checkpoint's model in a project: its class, its arguments and its input. docs/code.md is the manual."""
