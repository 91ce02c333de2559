"""Object and boundary priors, their store, and the build that fills it."""
