"""Joining the parts of objects that tile seams cut."""

import numpy as np

MIN_CONTACT = 3  # pixels
MIN_IOU = 0.5  # above this a run can match only one other, so neighbours stay apart


def edge_of(ids: np.ndarray) -> np.ndarray:
    """The objects along an array's first row. A mask often stops a pixel short of its tile's edge."""
    return np.where(ids[0] > 0, ids[0], ids[min(1, len(ids) - 1)])


def seam_pairs(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """(n, 2) ids that are one object, from the two sides of a seam.

    Each unbroken run of an id is matched on its own, so both legs of a U join its base.
    """
    runs = np.stack([np.cumsum(np.diff(side, prepend=side[0]) != 0) for side in (ours, theirs)])
    (our_run, their_run), first, contact = np.unique(runs, axis=1, return_index=True, return_counts=True)
    union = np.bincount(runs[0])[our_run] + np.bincount(runs[1])[their_run] - contact
    pairs = np.column_stack([ours[first], theirs[first]])
    return pairs[(pairs > 0).all(1) & (contact >= MIN_CONTACT) & (contact > MIN_IOU * union)]
