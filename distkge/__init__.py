"""A fast, distributed trainer of knowledge-graph embeddings."""
