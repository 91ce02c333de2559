"""A first run, from nothing: a drawn town through the real stages."""
