"""The one error that users are meant to read."""


class PriorsamError(Exception):
    """A mistake in the user's files or settings. The message names the file, the cause and the remedy."""
