"""An array as a scene, so that arrays and files take one path and give one result."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.rasters.raster import MAX_BANDS, write_geotiff
from priorsam.pipeline.scenes.scene import Scene


@contextmanager
def scene_of_array(
    image: np.ndarray, extra_bands: Sequence[int] = (), dtype: str | None = None
) -> Iterator[tuple[Scene, Path]]:
    """A temporary scene of a (height, width) or (height, width, bands) array, and a place for its priors.

    The last bands are extra layers of `extra_bands` each, and the others then have `dtype`.
    """
    bands = np.moveaxis(np.atleast_3d(image), 2, 0)
    if image.ndim not in (2, 3) or len(bands) > MAX_BANDS or not image.size:
        raise PriorsamError(f"An image is (height, width, bands) with at most {MAX_BANDS} bands, not {image.shape}.")
    if sum(extra_bands) >= len(bands):
        raise PriorsamError(f"The array needs the imagery's bands, then {sum(extra_bands)} of the extra layers.")
    bands, *layers = np.split(bands, len(bands) - np.cumsum(extra_bands[::-1], dtype=int)[::-1])
    bands = bands.astype(dtype) if layers else bands
    colours = {"photometric": "rgb" if len(bands) >= 3 else "minisblack", "alpha": "unspecified"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "array.tif").as_posix()
        write_geotiff(path, bands, **colours)
        extra = tuple(Path(folder, f"{i}.tif").as_posix() for i in range(len(layers)))
        for file, layer in zip(extra, layers, strict=True):
            write_geotiff(file, layer, photometric="minisblack", alpha="unspecified")
        yield Scene("array", path, extra=extra), Path(folder, "priors.zarr")
