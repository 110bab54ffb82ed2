"""What every room may use: errors, settings, files, and their shared records and protocols."""
