"""Turns users' files, frames and lists of triples into a dataset. docs/data.md is the manual."""
