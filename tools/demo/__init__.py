"""Trains the demo model. docs/demo.md has the commands and the results."""
