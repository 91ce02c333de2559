"""From labelled scenes to a run."""
