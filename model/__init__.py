"""PriorSAM-DBNet: the network, its training, its maps and their scores."""
