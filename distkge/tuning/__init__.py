"""A search over options, on Optuna, that never looks at the test split."""
