"""Class names and colours as a GIS reads them: a raster's attribute table, and a layer's style."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from priorsam.pipeline.basics.files import digest
from priorsam.pipeline.manifests.manifest import LandClass
from priorsam.pipeline.outputs.pictures import class_palette
from priorsam.pipeline.outputs.texts import TextOutput

# Name, type and usage, in GDAL's codes.
_FIELDS = (("Value", 0, 5), ("Class", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8))
_NOTHING = digest([])


class LegendOutput(TextOutput):
    """NAME.aux.xml. A GIS caches statistics in it just by looking, and that is no edit."""

    sign = b'<MDI key="WRITER">priorsam'

    def write_classes(self, classes: Sequence[LandClass]) -> None:
        root = Element("PAMDataset")
        SubElement(SubElement(root, "Metadata", domain="legend"), "MDI", key="WRITER").text = "priorsam"
        table = SubElement(
            SubElement(root, "PAMRasterBand", band="1"), "GDALRasterAttributeTable", tableType="thematic"
        )
        for i, definition in enumerate(_FIELDS):
            field = SubElement(table, "FieldDefn", index=str(i))
            for tag, text in zip(("Name", "Type", "Usage"), definition, strict=True):
                SubElement(field, tag).text = str(text)
        for i, (land, colour) in enumerate(zip(classes, class_palette(classes).tolist(), strict=False)):
            row = SubElement(table, "Row", index=str(i))
            for cell in (i, land.name, *colour):
                SubElement(row, "F").text = str(cell)
        self.write(_text(root))

    def meaning(self, contents: bytes) -> str:
        try:
            root = ElementTree.fromstring(
                contents, ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
            )
        except ElementTree.ParseError:
            return digest([contents] if contents.strip() else [])
        cached = {
            e
            for path in (".//Histograms", ".//Metadata[@domain]", ".//Description[.='class']")
            for top in root.iterfind(path)
            for e in top.iter()
        }
        return digest(
            text
            for element in root.iter()
            if element not in cached and not element.get("key", "").startswith("STATISTICS_")
            if (text := str(element.attrib) if element.tag in ("Entry", "GCP") else (element.text or "").strip())
        )

    def _current_state(self) -> tuple[int, ...]:
        meaning = self.meaning(self.path.read_bytes()) if self.path.is_file() else _NOTHING
        return () if meaning == _NOTHING else (int(meaning, 16),)

    def _require_closed(self) -> None:
        """GDAL holds it open only while it reads it."""


def class_style(classes: Sequence[LandClass], shown: Sequence[int]) -> str:
    """QGIS's QML, for polygons with the field `class`."""
    root = Element("qgis", version="3.28", styleCategories="Symbology")
    renderer = SubElement(root, "renderer-v2", type="categorizedSymbol", attr="class")
    categories, symbols, palette = (
        SubElement(renderer, "categories"),
        SubElement(renderer, "symbols"),
        class_palette(classes),
    )
    for i in shown:
        SubElement(categories, "category", value=classes[i].name, label=classes[i].name, symbol=str(i), render="true")
        layer = SubElement(SubElement(symbols, "symbol", type="fill", name=str(i)), "layer", {"class": "SimpleFill"})
        options = SubElement(layer, "Option", type="Map")
        for name, value in (("color", "{},{},{},255".format(*palette[i])), ("outline_style", "no")):
            SubElement(options, "Option", type="QString", name=name, value=value)
    return _text(root)


def choice_style(field: str, choices: Sequence[str]) -> str:
    """QGIS's QML, which makes a field a drop-down list."""
    root = Element("qgis", version="3.28", styleCategories="Fields|Forms")
    widget = SubElement(
        SubElement(SubElement(root, "fieldConfiguration"), "field", name=field), "editWidget", type="ValueMap"
    )
    listed = SubElement(
        SubElement(SubElement(widget, "config"), "Option", type="Map"), "Option", type="List", name="map"
    )
    for choice in choices:
        SubElement(SubElement(listed, "Option", type="Map"), "Option", type="QString", name=choice, value=choice)
    return _text(root)


def _text(root: Element) -> str:
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"
