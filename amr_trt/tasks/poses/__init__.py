"""Poses: boxes, each with keypoints."""
