"""Scenes: the images of a job, their bands and their ground."""
