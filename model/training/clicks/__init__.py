"""Training from sparse labels: a linear classifier on a frozen encoder, chosen by cross-validation."""
