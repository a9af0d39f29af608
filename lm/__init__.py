"""Sequence models whose body may stay frozen: the network, its trainer and its run directories."""
