"""All that reaches below rclpy's public API, into rcl or DDS. Each such use has a test."""
