# The watchdog's settings; docs/watchdog.md explains them. This is not a ROS parameter file.
# A file of your own needs `version`, and only the keys that differ from these.
version: 1

# From cool and fast to hot and slow. A rung keeps what the one above it gave up.
rungs:
  - name: full
  - name: lean
    above_c: 84
    battery_below_percent: 20
    precision: int8
    max_rate_hz: 20
    speed_percent: 90
  - name: warm
    above_c: 87
    battery_below_percent: 10
    max_rate_hz: 15
    gpu_clock_percent: 80
    pause_below_priority: 0
    speed_percent: 70
  - name: hot
    above_c: 90
    max_rate_hz: 10
    gpu_clock_percent: 60
    modes_down: 1
    speed_percent: 50
  - name: critical
    above_c: 93
    max_rate_hz: 5
    gpu_clock_percent: 40
    modes_down: 2
    speed_percent: 25

power_modes: []  # The nvpmodel modes that `modes_down` may use, such as [25W, 15W].
power_budget_w: 0  # For the whole module; 0 is none.

emergency_c: 95
hysteresis_c: 6
filter_s: 3
lookahead_s: 10
down_dwell_s: 5
up_dwell_s: 30

sensor_timeout_s: 2
pipeline_timeout_s: 1
nvpmodel_timeout_s: 10

blind_speed_percent: 10
degraded_speed_percent: 50
speed_sources: [speed_limit/zones, speed_limit/people]
max_speed_mps: 0  # The controller's top speed. Needed only if a source sends absolute limits.
