"""Notes that a command picks out by their kind, never by their words. To a user each is plain text."""


class GuessNote(str):
    """An input's shape was not typed, or is taken in a way that typing another would change."""


class FixedSizeNote(str):
    """An axis of the export takes one size only."""
