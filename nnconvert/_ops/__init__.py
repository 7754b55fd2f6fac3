"""One function a command. Each returns a dataclass and never prints."""
