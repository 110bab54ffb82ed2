"""Short-lived nodes by which the commands measure, examine and feed running ones."""
