"""Reading one raster, whatever its type, mask or layout."""
