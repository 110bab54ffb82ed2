"""2D and 3D lidars: their messages, their settings and their health."""
