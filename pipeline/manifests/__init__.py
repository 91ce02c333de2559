"""The manifest, and the files that its patterns or a folder name."""
