"""Scores a model against all entities, to rank held-out triples or to predict new ones."""
