"""What names say about labels. They only settle what the values leave open."""

import re

CLASS_FIELD = re.compile(
    r"(?i)^(label|kind|type|cat|code|value|dn|gridcode)(_?(id|name))?$|class|klass|clase|categor|cover|land_?use|lulc"
)
MEASURE = re.compile(
    r"(?i)(^|_)(f?id|osm|ref|uid|no|nr)($|_)|objectid|area|length|height|level|floor|year|date|time|source|user|author"
    r"|version|truncat|partial|conf|score|colou?r|visib|extrude|tessel|draw|addr|note|comment|descr|alti"
)
OBJECT = re.compile(
    r"(?i)buil|house|roof|footprint|road|street|path|rail|water|river|lake|pond|pool|tree|\bcars?\b|vehicle|solar"
)
GROUND = re.compile(
    r"(?i)forest|wood|crop|farm|field|grass|meadow|pasture|bare|soil|sand|rock|urban|vegetat|shrub|scrub|wetland|paved"
)
"""Covers that go on beyond any one feature, unlike an `OBJECT`."""
OUTLINE = re.compile(r"(?i)aoi|roi\b|extent|boundar|outline|survey|study|coverage|limit|\barea\b|\bsite\b")
BACKGROUND = re.compile(r"(?i)^_*background_*$")
VOID = re.compile(r"(?i)^_*(ignored?|void|no_? ?data|unlabell?ed)_*$")


def is_cover(name: str) -> bool:
    return bool(OBJECT.search(name) or GROUND.search(name))
