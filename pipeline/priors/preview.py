"""A picture of a scene's priors."""

from priorsam.flags import Location
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.basics.tables import Picture
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.outputs.output import Origin
from priorsam.pipeline.outputs.pictures import (
    boundary_picture,
    busiest_view,
    claim_picture,
    object_picture,
    save_panels,
)
from priorsam.pipeline.scenes.bands import to_rgb
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.store.arrays import ScenePriors
from priorsam.pipeline.store.store import PriorStore


@command
def preview_priors(store: Location, out: Location, *, scene: str | None = None, overwrite: bool = False) -> Picture:
    """Draw image, SGO and SGB at full resolution. Of a large scene, the 1024 px with the most finished tiles."""
    picture = claim_picture(out, Origin([store], part="preview"), overwrite)
    opened = PriorStore.open(store)
    if scene is not None and scene not in opened.scenes:
        raise PriorsamError(f"{opened.label} has no scene '{scene}'. `priorsam priors status` lists its scenes.")
    record = next((r for r in opened.scenes.values() if scene in (None, r.name) and opened.done(r).any()), None)
    if record is None:
        raise PriorsamError(f"{opened.label} has no finished tile to show. Run `priorsam priors build`.")

    window, priors = busiest_view(record.tiling, opened.done(record)), ScenePriors(opened.location, record)
    ids, edges = priors.read_ids(window), priors.read_layer("sgb", window) == 1
    panels = [(f"SGO: {ids.max()} objects", object_picture(ids)), ("SGB", boundary_picture(edges))]
    source = Scene(
        record.name, record.source, resolution=record.resolution, nodata=tuple(record.fill) if record.fill else False
    )
    try:
        if not source.known_as([record.fingerprint], source.filled_fingerprint):
            raise PriorsamError(f"{record.source} has changed since the build.")
        panels.insert(0, (record.name, to_rgb(*source.read(window, record.bands), record.stretch)))
    except PriorsamError as error:
        log.info("The imagery is left out: %s", error)
    save_panels(picture, panels, len(panels))
    return Picture.read(picture.path)
