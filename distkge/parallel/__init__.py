"""Workers, the bucket schedule, partitioned tables and the parameter server."""
