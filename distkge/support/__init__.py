"""Plumbing that knows nothing of graphs: messages, errors, options, storage and numba."""
