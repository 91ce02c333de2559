"""An array as a scene, so that arrays and files take one path and give one result."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.scenes.raster import MAX_BANDS, write_geotiff
from priorsam.pipeline.scenes.scene import Scene


@contextmanager
def scene_of_array(image: np.ndarray) -> Iterator[tuple[Scene, Path]]:
    """A temporary scene of a (height, width) or (height, width, bands) array, and a place for its priors."""
    bands = np.moveaxis(np.atleast_3d(image), 2, 0)
    if image.ndim not in (2, 3) or len(bands) > MAX_BANDS or not image.size:
        raise PriorsamError(f"An image is (height, width, bands) with at most {MAX_BANDS} bands, not {image.shape}.")
    colours = {"photometric": "rgb" if len(bands) >= 3 else "minisblack", "alpha": "unspecified"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "array.tif").as_posix()
        write_geotiff(path, bands, **colours)
        yield Scene("array", path), Path(folder, "priors.zarr")
