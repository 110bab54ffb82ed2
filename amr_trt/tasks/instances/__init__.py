"""Instance masks: boxes, each with the pixels of its object."""
