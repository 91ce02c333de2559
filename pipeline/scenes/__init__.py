"""Manifests, rasters, labels and the tile grid."""
