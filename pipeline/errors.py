"""The one error that users are meant to read."""

from collections.abc import Callable, Iterable, Sequence


class PriorsamError(Exception):
    """A mistake in the user's files or settings. The message names the file, the cause and the remedy."""

    def __init__(self, message: str, faults: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.faults = list(faults) or [message]


class Stopped(PriorsamError):
    """A failure of one task that every other would share."""


def raise_all(faults: Sequence[str]) -> None:
    """Raise the first fault, if there is one. The rest travel with it, for `data check`."""
    if faults:
        more = (
            f"\n{len(faults) - 1} more like it. `priorsam data check` lists a manifest's faults." if faults[1:] else ""
        )
        raise PriorsamError(faults[0] + more, faults)


def attempt_all[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], faults: list[str] | None = None
) -> list[Result]:
    """Try every item, so that one run shows all the faults. They are raised at the end, or added to `faults`."""
    results, found = [], [] if faults is None else faults
    for item in items:
        try:
            results.append(function(item))
        except PriorsamError as error:
            found += error.faults
    if faults is None:
        raise_all(list(dict.fromkeys(found)))
    return results
