"""The kinds of reading that a model takes. Each is a folder, and imports neither CUDA nor ROS."""
