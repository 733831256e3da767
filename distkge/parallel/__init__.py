"""The ranks of a job: starting and joining them, their collectives, and their schedule."""
