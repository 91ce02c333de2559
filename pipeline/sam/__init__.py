"""Grid-prompted SAM: tensors in, tensors out."""
