"""Manifests, rasters and the tile grid."""
