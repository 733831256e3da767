"""Embedding tables with their optimizer state: partitioned, parked, and served to other workers."""
