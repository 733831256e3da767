"""What a run writes for other programs and for people: exports, and the report."""
