"""Measurements of a trained network's embeddings and hidden states."""
