"""From a run and a scene to a map."""
