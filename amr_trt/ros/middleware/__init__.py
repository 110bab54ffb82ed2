"""All that reaches below rclpy's public API, into rcl or DDS."""
