"""File formats: one reader each, and the streaming writers. Nothing that a file names is imported or called."""
