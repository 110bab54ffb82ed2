"""Runs over recorded frames: stored results and accuracy."""
