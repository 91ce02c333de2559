"""Drafting a manifest from the files that a user has."""
