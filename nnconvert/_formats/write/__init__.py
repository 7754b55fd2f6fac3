"""The streaming writers, and outputs that appear whole or not at all."""
