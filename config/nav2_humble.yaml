# Nav2 1.1 (Humble) with amr_trt's `obstacles: true` and `speed_limit: true`.
# Merge these keys into your own parameters. They extend nav2_bringup's. See docs/nav2.md.
# Topics are absolute, as a costmap has a namespace of its own: add yours, and the camera's name.
#
# controller -> cmd_vel_nav -> velocity_smoother -> cmd_vel -> collision_monitor
#   -> cmd_vel_safe -> twist_mux (twist_mux.yaml) -> the base

controller_server:
  ros__parameters:
    speed_limit_topic: speed_limit  # From the watchdog. Without one, use speed_limit/people.
    # The stock 0.5 m in 10 s fails the goal of a robot that we have slowed to 10 or 15%.
    progress_checker:
      required_movement_radius: 0.1
      movement_time_allowance: 10.0
    # Only pure pursuit reads this. At those speeds its stock 1 s looks less than a cell ahead.
    FollowPath:
      max_allowed_time_to_collision_up_to_carrot: 2.5

# When the controller stops sending, its last command lasts this long, and then falls to zero.
velocity_smoother:
  ros__parameters:
    velocity_timeout: 0.25

local_costmap:
  local_costmap:
    ros__parameters:
      resolution: 0.05  # Our `resolution_m`.
      plugins: [voxel_layer, camera_layer, inflation_layer]
      # Each update wipes this layer and draws the newest `obstacles`, which holds all we remember.
      camera_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        combination_method: 1  # The highest cost wins, so we never clear another sensor's mark.
        min_obstacle_height: -100.0  # We have judged heights, and a ramp must not drop a mark.
        max_obstacle_height: 100.0
        observation_sources: marks wipe
        marks:
          topic: /obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: -100.0
          max_obstacle_height: 100.0  # The default, 0, drops every point.
          obstacle_max_range: 5.0  # Under the wipe's range, so that it reaches every mark.
          expected_update_rate: 0.5  # Seconds. The default, 0, never notices silence.
        wipe:
          topic: /wipe
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -100.0
          max_obstacle_height: 100.0
          raytrace_min_range: 0.0
          raytrace_max_range: 6.0
      # With a `floor_model`, add floor_layer to `plugins`, after camera_layer.
      floor_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        combination_method: 1
        min_obstacle_height: -0.5
        max_obstacle_height: 2.0
        observation_sources: floor
        floor:
          topic: /floor_scan
          data_type: LaserScan
          marking: true
          clearing: true
          inf_is_valid: true  # +inf is floor all the way. NaN is unknown, and is skipped.
          min_obstacle_height: -0.5
          max_obstacle_height: 2.0
          obstacle_max_range: 5.0  # Under our `max_range_m`, or Nav2 marks where each +inf ends.
          raytrace_min_range: 0.5  # Set this to the nearest floor that the camera sees.
          raytrace_max_range: 6.0
          expected_update_rate: 0.5

global_costmap:
  global_costmap:
    ros__parameters:
      plugins: [static_layer, obstacle_layer, camera_layer, inflation_layer]
      # A wipe would make unmapped space free, through walls. So here each cloud marks for 1 s, and
      # for 4 s clears the cells that it marked, wherever localisation has since put the robot.
      camera_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        combination_method: 1  # Jazzy's 2 would drop a mark on a cell that the map does not know.
        min_obstacle_height: -100.0
        max_obstacle_height: 100.0
        observation_sources: marks old_marks rays
        marks:
          topic: /obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: -100.0
          max_obstacle_height: 100.0
          obstacle_max_range: 10.0
          observation_persistence: 1.0
          expected_update_rate: 0.0  # The local costmap and its controller stop a blind robot.
        old_marks:
          topic: /obstacles
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -100.0
          max_obstacle_height: 100.0
          raytrace_min_range: 0.0
          raytrace_max_range: 11.0
          observation_persistence: 4.0  # Over that of `marks`, by at least two updates.
        # These clear what is left if the costmap has stalled for longer than that.
        rays:
          topic: /clearing
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -100.0
          max_obstacle_height: 100.0
          raytrace_min_range: 0.0
          raytrace_max_range: 6.0
      # With a `floor_model`, add floor_layer to `plugins`, after camera_layer.
      floor_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        combination_method: 1
        min_obstacle_height: -0.5
        max_obstacle_height: 2.0
        observation_sources: floor
        floor:
          topic: /floor_scan
          data_type: LaserScan
          marking: true
          clearing: true
          inf_is_valid: true  # +inf is floor all the way. NaN is unknown, and is skipped.
          min_obstacle_height: -0.5
          max_obstacle_height: 2.0
          obstacle_max_range: 5.0  # Under our `max_range_m`, or Nav2 marks where each +inf ends.
          raytrace_min_range: 0.5  # Set this to the nearest floor that the camera sees.
          raytrace_max_range: 6.0
          expected_update_rate: 0.0
      # For slow zones, list speed_filter in `filters`. The watchdog passes its limit on.
      speed_filter:
        plugin: nav2_costmap_2d::SpeedFilter
        speed_limit_topic: /speed_limit/zones  # With no first slash, it is under /global_costmap.

# Humble's bringup does not start this node: start it yourself, or the robot gets no commands.
# It ignores a source that has gone silent, so it is not what stops a blind robot.
collision_monitor:
  ros__parameters:
    base_frame_id: base_footprint
    odom_frame_id: odom
    cmd_vel_in_topic: cmd_vel
    cmd_vel_out_topic: cmd_vel_safe
    source_timeout: 0.5
    polygons: [FootprintApproach]
    FootprintApproach:
      type: polygon
      action_type: approach
      footprint_topic: /local_costmap/published_footprint
      time_before_collision: 1.2
      max_points: 1  # We send one point for each cell, and a table leg fills few.
    observation_sources: [camera]
    camera:
      type: pointcloud
      topic: /obstacles
      min_height: -0.5
      max_height: 2.0
