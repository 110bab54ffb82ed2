# Stops the robot while it cannot see, or while the watchdog is dead. See docs/watchdog.md.
# Remap `cmd_vel_out` to the base's topic, which nothing else may write: `cmd_vel` is Nav2's.
# The base must still stop by itself when commands cease, as they do if this node dies.

/**/twist_mux:
  ros__parameters:
    use_stamped: false  # As Nav2 on Humble and Jazzy. true with its `enable_stamped_cmd_vel`.
    topics:
      # The collision monitor's output, in nav2_humble.yaml and nav2_jazzy.yaml alike.
      navigation:
        topic: cmd_vel_safe
        timeout: 0.5
        priority: 10
      # For Jazzy's docking server, add `-r cmd_vel_dock:=cmd_vel`. Never do so on Humble, where
      # `cmd_vel` holds the commands that the monitor has yet to check.
      docking:
        topic: cmd_vel_dock
        timeout: 0.5
        priority: 20
      # A lock only withholds commands, Nav2's zero among them. So the watchdog sends its own.
      stop:
        topic: cmd_vel_stop
        timeout: 0.25
        priority: 95
      # Above the lock, so that an operator can still drive a blind robot away.
      joystick:
        topic: cmd_vel_joy
        timeout: 0.5
        priority: 100
    locks:
      perception:
        topic: motion_lock
        timeout: 0.5  # Silence for this long locks too.
        priority: 90
