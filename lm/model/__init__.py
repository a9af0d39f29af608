"""The network (embeddings + body + unembedding), the `Body` interface, and decoding."""
