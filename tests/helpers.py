"""Small real files, and a cheap stand-in for SAM. Worker processes import this too."""

import json
import os
import resource
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
import shapely
from affine import Affine
from rasterio.rpc import RPC
from scipy import ndimage

from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.labels.reading import open_labels
from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.rasters.raster import open_dataset
from priorsam.pipeline.scenes.source import open_manifest

UTM = "EPSG:32632"
ORIGIN = Affine(0.5, 0, 500_000, 0, -0.5, 5_400_000)
COLOURS = np.array([[40, 160, 40], [200, 40, 40], [40, 40, 200]], np.uint8)
NAMES = ("field", "roof", "water")
CLASSES = "".join(
    f'[[classes]]\nname = "{name}"\ncolor = "#{bytes(colour).hex()}"\nvalue = {value}\n'
    for value, (name, colour) in enumerate(zip(NAMES, COLOURS, strict=True))
)
TINY = {
    "backbone": "test_resnet",
    "pretrained": False,
    "width": 16,
    "crop": 64,
    "backbone_rate": 1.0,
    "learning_rate": 0.01,
}


@dataclass(frozen=True)
class Regions:
    """Objects are connected regions of one colour. The commonest colour of the test scenes is no object."""

    log: str | None = None
    seconds: float = 0

    def identity(self, settings):
        return "regions"

    def prepare(self, settings):
        return "cpu", "fp32"

    def __call__(self, tile, settings):
        time.sleep(self.seconds)
        if self.log:
            with Path(self.log).open("a") as file:
                print(os.getpid(), zlib.crc32(tile.tobytes()), file=file)
        ids = np.zeros(tile.shape[:2], np.uint16)
        for band in (0, 2):
            parts, _ = ndimage.label(tile[..., band] > 128)
            ids = np.where(parts > 0, parts + ids.max(), ids).astype(np.uint16)
        return ids


def build(source, store, segmenter=None, *, options=None, **settings):
    how = BuildOptions(segmenter=segmenter or Regions(), device="cpu", **(options or {}))
    return build_priors(source, store, options=how, **{"tile": 64, **settings})


def blocks(height, width, seed=0):
    """Class numbers: rectangles of roof and water on a field."""
    rng, classes = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    for _ in range(max(1, height * width // 1200)):
        y, x, (h, w) = rng.integers(height), rng.integers(width), rng.integers(12, 32, 2)
        classes[y : y + h, x : x + w] = rng.integers(1, 3)
    return classes


def picture(classes, seed=0):
    noise = np.random.default_rng(seed).integers(-20, 20, (3, *classes.shape))
    return (np.moveaxis(COLOURS[classes], 2, 0) + noise).astype(np.uint8)


def write(path, pixels, *, tags=None, palette=None, mask=None, place=0, **profile):
    """`place` moves a scene to its own ground. `crs=None` makes a plain image."""
    path, pixels = Path(path), pixels[None] if pixels.ndim == 2 else pixels
    path.parent.mkdir(parents=True, exist_ok=True)
    driver = {".png": "PNG", ".jpg": "JPEG"}.get(path.suffix.lower(), "GTiff")
    if driver == "GTiff" and profile.get("crs", UTM) and "gcps" not in profile:
        profile = {"crs": UTM, "transform": Affine.translation(20_000 * place, 0) @ ORIGIN, **profile}
    shape = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
    with open_dataset(str(path), "w", **{"driver": driver, "dtype": pixels.dtype, **shape, **profile}) as file:
        if tags:
            file.colorinterp = [rasterio.enums.ColorInterp[tag] for tag in tags.split()]
        if palette is not None:
            file.write_colormap(1, dict(enumerate(map(tuple, palette.tolist()))))
        file.write(pixels)
        if mask is not None:
            file.write_mask(mask)
    return path


def rpcs_at(left, top=0):
    """For pixels of about half a metre, `left` and `top` of them from one corner."""
    one, east, north = np.eye(20)[:3].tolist()
    offsets = {"lat_off": 49, "long_off": 9, "height_off": 0, "line_off": -top, "samp_off": -left}
    scales = {"lat_scale": -0.0045, "long_scale": 0.007, "height_scale": 500, "line_scale": 1000, "samp_scale": 1000}
    return RPC(**offsets, **scales, line_num_coeff=north, line_den_coeff=one, samp_num_coeff=east, samp_den_coeff=one)


def read(path):
    with open_dataset(str(path)) as file:
        return file.read(1)


def add_overviews(path):
    with rasterio.open(path, "r+") as file:
        file.build_overviews([2, 4])


@contextmanager
def disk_full_at(size):
    """A write fails once its file has `size` bytes. Python ignores the signal that goes with it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def write_vrt(path, shape, sources):
    """A mosaic of (file, top, left, side) RGB squares."""

    def band(number, colour):
        parts = "".join(
            f'<SimpleSource><SourceFilename relativeToVRT="0">{file}</SourceFilename><SourceBand>{number}</SourceBand>'
            f'<SrcRect xOff="0" yOff="0" xSize="{side}" ySize="{side}"/>'
            f'<DstRect xOff="{left}" yOff="{top}" xSize="{side}" ySize="{side}"/></SimpleSource>'
            for file, top, left, side in sources
        )
        return (
            f'<VRTRasterBand dataType="Byte" band="{number}"><ColorInterp>{colour}</ColorInterp>{parts}</VRTRasterBand>'
        )

    place = f"<SRS>{UTM}</SRS><GeoTransform>{', '.join(map(str, ORIGIN.to_gdal()))}</GeoTransform>"
    bands = "".join(band(*entry) for entry in enumerate(("Red", "Green", "Blue"), 1))
    path.write_text(f'<VRTDataset rasterXSize="{shape[1]}" rasterYSize="{shape[0]}">{place}{bands}</VRTDataset>')
    return path


def write_features(path, features):
    """(geometry in `ORIGIN`'s pixels, properties) as GeoJSON in longitude and latitude."""
    import rasterio.warp

    def place(shape):
        if shape is None or shape.is_empty:
            return None
        return rasterio.warp.transform_geom(
            UTM, "EPSG:4326", shapely.affinity.affine_transform(shape, ORIGIN.to_shapely())
        )

    listed = [{"type": "Feature", "geometry": place(shape), "properties": values} for shape, values in features]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": listed}))
    return path


def write_layer(path, shapes, layer=None, crs=UTM, geometry="Unknown", **fields):
    import pyogrio.raw

    placed = [shapely.affinity.affine_transform(shape, ORIGIN.to_shapely()) for shape in shapes]
    columns = [np.array(values) for values in fields.values()]
    pyogrio.raw.write(
        str(path),
        shapely.to_wkb(placed),
        columns,
        list(fields),
        layer=layer,
        crs=crs,
        geometry_type=geometry,
        driver="OpenFileGDB" if path.suffix == ".gdb" else None,
    )
    return path


def labels_of(manifest):
    """Each labelled image's class names, over all its splits. Empty where a pixel counts for nothing."""
    source, contents = open_manifest(manifest)
    names, found = np.array([land.name for land in contents.classes] + [""] * 256, object), {}
    for scene in (scene for scene in source.scenes if scene.label):
        whole = Window(0, 0, *scene.imagery.grid.shape)
        found[scene.name] = np.where(
            scene.valid(whole), names[open_labels(scene, contents).read(whole)], found.get(scene.name, "")
        )
    return found


def polygons(classes):
    import rasterio.features

    found = rasterio.features.shapes(classes, classes > 0)
    return [(shapely.geometry.shape(shape), {"kind": NAMES[int(value)]}) for shape, value in found]


def scene_table(image, label=None, split="train", **keys):
    keys = {"split": split, "image": image, **({"label": label} if label else {}), **keys}
    return "[[scenes]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def write_manifest(folder, *tables, head="", classes=CLASSES, name="m.toml"):
    (folder / name).write_text("\n".join([head, classes, *tables]), encoding="utf-8")
    return folder / name


def make_dataset(folder, splits=("train", "val", "test"), shape=(200, 230)):
    for i, split in enumerate(splits):
        classes = blocks(*shape, seed=i)
        write(folder / f"{split}.tif", picture(classes), place=i)
        write(folder / f"{split}-labels.tif", classes, place=i)
    return write_manifest(folder, *(scene_table(f"{split}.tif", f"{split}-labels.tif", split) for split in splits))


def command(*words):
    return [sys.executable, "-m", "priorsam.cli", *map(str, words)]


def cli(*words, **options):
    return subprocess.run(command(*words), capture_output=True, text=True, timeout=600, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
