"""Fitting the head of a floor model to a site, on the CPU."""
