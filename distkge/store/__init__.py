"""Run folders and their checkpoints. docs/formats.md describes the files."""
