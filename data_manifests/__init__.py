"""Manifests of the benchmark data sets."""
