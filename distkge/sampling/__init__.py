"""numba samplers: from Parquet shards to batches with their negatives, ahead of the step."""
