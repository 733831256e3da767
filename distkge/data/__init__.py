"""Stored datasets, generated graphs, and what can be counted in them."""
