"""A lidar's sweeps around the robot: their filter, and their part in the memory."""
