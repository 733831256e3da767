"""From users' triples to prepared datasets, and reading those back."""
