"""Dense depth from one picture."""
