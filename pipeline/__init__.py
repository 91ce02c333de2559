"""Imagery in, priors out."""
