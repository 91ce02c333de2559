"""The prior store, and which tiles it holds or lacks."""
