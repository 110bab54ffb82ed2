"""What models' outputs mean. Each task is a folder, and imports neither CUDA nor ROS."""
