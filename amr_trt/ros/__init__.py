"""Nodes, parameters and messages."""
