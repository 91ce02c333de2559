import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from priorsam.pipeline.geometry.tiles import Tiling, Window, covered_by, nearest

shapes = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(shapes, st.integers(4, 100))
def test_tiles_cover_each_pixel_once_and_views_are_full_size(shape, size):
    tiling, covered = Tiling(shape, size), np.zeros(shape, int)
    for tile in np.ndindex(tiling.shape):
        window, view = tiling.window(*tile), tiling.view(*tile)
        covered[window.slices] += 1
        assert view.shape == (min(size, shape[0]), min(size, shape[1]))
        assert view.clipped(shape) == view and view.intersection(window) == window
        assert tiling.touched(window) == Window(*tile, 1, 1)
    assert (covered == 1).all()


@given(shapes, shapes, st.integers(4, 40))
def test_resampling_piece_by_piece_takes_the_pixel_under_each_centre(shape, target_shape, size):
    source, result = np.arange(np.prod(shape)).reshape(shape), np.zeros(target_shape, int)
    for window in Tiling(shape, size).windows():
        if 0 not in (target := covered_by(window, shape, target_shape)).shape:
            read, pick = nearest(target, target_shape, shape)
            result[target.slices] += source[window.slices][read.within(window)][pick]
    centres = [((np.arange(n) + 0.5) * m / n + 1e-9).astype(int) for n, m in zip(target_shape, shape, strict=True)]
    assert np.array_equal(result, source[np.ix_(*centres)])
