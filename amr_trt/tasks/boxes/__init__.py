"""Boxes around objects, each with a score and a class."""
