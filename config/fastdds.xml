<?xml version="1.0" encoding="UTF-8"?>
<!--
  Fast DDS with room for a frame in its shared memory, which by default holds 512 KiB.
  Set FASTRTPS_DEFAULT_PROFILES_FILE to this file for the camera's process, and for ours.

  It names no network transport, so the one that ROS sets up keeps your discovery range.
-->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>memory</transport_id>
      <type>SHM</type>
      <maxMessageSize>8388608</maxMessageSize>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_frames" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>memory</transport_id>
      </userTransports>
      <!-- For cameras on other hosts. The built-in shared memory also takes twice this size. -->
      <listenSocketBufferSize>8388608</listenSocketBufferSize>
    </rtps>
  </participant>
</profiles>
