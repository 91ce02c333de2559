"""The `priors` commands: filling a store with SAM, and looking at it."""
