"""Universal transformers (Liu, Andoni and Hsu, 2026). docs/universal.md derives the construction.

One fixed body simulates any attention-only "target" of a given shape, by a choice of embedding.
"""
