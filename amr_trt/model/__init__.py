"""Manifests, downloads and model families."""
