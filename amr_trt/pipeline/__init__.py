"""Slots, stages and scheduling, free of ROS."""
