"""Algorithmic tasks, whose problems are generated and checked by a program."""
