"""Redrawing one outline with straight walls.

Its points are cut into runs that each get one line: along the building's axis, across it, or at a higher price in any
direction. Dynamic programming finds the cuts with the least squared error plus price.
"""

import numpy as np
import shapely

POINTS = 160  # on a ring, unless that would put them too far apart
MAX_POINTS = 1200
DETAIL, MIN_DETAIL = 0.05, 1.2  # the shallowest step in a wall: of the root of the area, and in pixels
SLANT_PRICE = 2.5  # in square walls
MIN_IOU = 0.75
ALONG, ACROSS, SLANTED = range(3)


def squared(shape: shapely.Geometry) -> shapely.Geometry:
    """A polygon in square pixels. It comes back as it is if no walls fit it."""
    detail = float(np.clip(DETAIL * np.sqrt(shape.area), MIN_DETAIL, 8 * MIN_DETAIL))
    rings = [_sampled(ring, detail) for ring in shapely.get_rings(shape)]
    axis = _axis(rings[0], detail)
    runs = _runs(rings[0] * axis.conjugate(), detail)
    axis *= _correction(runs)
    drawn = [_corners(_runs(ring * axis.conjugate(), detail), detail) * axis for ring in rings]
    if len(drawn[0]) < 3:
        return shape
    shell, *holes = (np.column_stack([ring.real, ring.imag]) for ring in drawn if len(ring) >= 3)
    parts = shapely.get_parts(shapely.make_valid(shapely.Polygon(shell, holes), method="structure"))
    result = max(parts, key=shapely.area, default=shape)
    return result if (result & shape).area >= MIN_IOU * (result | shape).area else shape


def _sampled(ring: shapely.Geometry, detail: float) -> np.ndarray:
    """Evenly spaced points as complex numbers, from the one furthest out, which is likely a corner."""
    x, y = shapely.get_coordinates(ring).T
    along = np.append(0, np.hypot(np.diff(x), np.diff(y)).cumsum())
    count = int(np.clip(along[-1] / detail, min(POINTS, 2 * along[-1]), MAX_POINTS))
    points = np.interp(np.linspace(0, along[-1], count, endpoint=False), along, x + 1j * y)
    return np.roll(points, -np.abs(points - points.mean()).argmax())


def _axis(points: np.ndarray, detail: float) -> complex:
    """The mean direction of short chords, with quarter turns alike."""
    reach = int(np.clip(4 * detail / np.abs(np.diff(points)).mean(), 1, max(1, len(points) // 12)))
    return np.exp(1j * np.angle(((np.roll(points, -reach) - points) ** 4).sum()) / 4)


def _runs(points: np.ndarray, detail: float) -> list[tuple[int, np.ndarray]]:
    points = np.append(points, points[0])
    x, y = (points - points.mean()).real, (points - points.mean()).imag
    sums = np.cumsum([np.append(0, term) for term in (np.ones_like(x), x, y, x * x, y * y, x * y)], axis=1)
    n, sx, sy, xx, yy, xy = sums[:, 1:, None] - sums[:, None, :-1]  # by a run's last and first point
    n = np.maximum(n, 1)
    xx, yy, xy = xx - sx * sx / n, yy - sy * sy / n, xy - sx * sy / n
    price = 2 * detail**3 / np.abs(np.diff(points)).mean()
    costs = np.stack([yy + price, xx + price, (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy) + SLANT_PRICE * price])
    cheapest, best, start = costs.min(0), np.zeros(len(points)), np.zeros(len(points), int)
    for end in range(1, len(points)):
        start[end] = (totals := best[:end] + cheapest[end, :end]).argmin()
        best[end] = totals[start[end]]
    runs, end = [], len(points) - 1
    while end:
        runs.append((int(costs[:, end, start[end]].argmin()), points[start[end] : end + 1]))
        end = start[end]
    return runs[::-1]


def _spread(points: np.ndarray) -> complex:
    """Its angle is twice that of the line through the points."""
    return ((points - points.mean()) ** 2).sum()


def _correction(runs: list[tuple[int, np.ndarray]]) -> complex:
    """The turn that best lays the square walls along the axes."""
    return np.exp(0.5j * np.angle(sum(_spread(run) * (1, -1, 0)[kind] for kind, run in runs)))


def _corners(runs: list[tuple[int, np.ndarray]], detail: float) -> np.ndarray:
    (first_kind, first), (last_kind, last) = runs[0], runs[-1]
    if len(runs) > 1 and first_kind == last_kind != SLANTED:  # the ring may have begun within a wall
        offset = (first.mean() - last.mean()) * (1j, 1)[first_kind]
        runs = [(first_kind, np.append(last, first)), *runs[1:-1]] if abs(offset.real) < detail else runs
    lines = [(run.mean(), (1, 1j, np.exp(0.5j * np.angle(_spread(run))))[kind], run[-1]) for kind, run in runs]
    corners = []
    for (a, u, cut), (b, v, _) in zip(lines, lines[1:] + lines[:1], strict=True):
        sine = (u * np.conjugate(v)).imag
        meeting = a + u * ((b - a) * np.conjugate(v)).imag / sine if abs(sine) > 1e-6 else np.inf
        if abs(meeting - cut) < 5 * detail:
            corners.append(meeting)
        else:  # a step between two walls that run alike
            corners += [point + way * ((cut - point) * np.conjugate(way)).real for point, way in ((a, u), (b, v))]
    return np.array(corners, complex)
