"""Are class changes denser along the edges of prediction windows than elsewhere?

python benchmarks/seams.py MAP.tif... [--crop 256] [--overlap 0.25]
"""

import argparse

import numpy as np

from priorsam.model.windows import OVERLAP, WindowGrid
from priorsam.pipeline.rasters.raster import open_dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("maps", nargs="+", help="made at the run's own resolution")
parser.add_argument("--crop", type=int, default=256)
parser.add_argument("--overlap", type=float, default=OVERLAP)
options = parser.parse_args()

on_edges, elsewhere = [], []
for path in options.maps:
    with open_dataset(path) as file:
        classes = file.read(1)
    windows = WindowGrid(classes.shape, options.crop, options.overlap)
    for lines, starts in zip((classes, classes.T), windows.origins, strict=True):
        is_edge = np.isin(np.arange(1, len(lines)), [starts, starts + options.crop])
        changes, valid = lines[1:] != lines[:-1], (lines[1:] != 255) & (lines[:-1] != 255)
        on_edges.append(changes[is_edge][valid[is_edge]])
        elsewhere.append(changes[~is_edge][valid[~is_edge]])
print(f"On window edges {np.concatenate(on_edges).mean():.2%}, elsewhere {np.concatenate(elsewhere).mean():.2%}")
