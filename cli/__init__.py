"""The priorsam command. Commands import what they call when they run, so that --help is instant."""
