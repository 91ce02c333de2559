"""The one error that users are meant to read."""

from collections.abc import Sequence


class PriorsamError(Exception):
    """A mistake in the user's files or settings. The message names the file, the cause and the remedy."""

    def __init__(self, message: str, faults: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.faults = list(faults) or [message]


def raise_all(faults: Sequence[str]) -> None:
    """Raise the first fault, if there is one. The rest travel with it, for `data check`."""
    if faults:
        more = (
            f"\n{len(faults) - 1} more like it. `priorsam data check` lists a manifest's faults." if faults[1:] else ""
        )
        raise PriorsamError(faults[0] + more, faults)
