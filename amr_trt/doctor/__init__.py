"""Checks of a machine and a robot. `run` lists them in order, and `health` is a command apart.

The doctor must run on a broken install, so compiled libraries load only in child processes.
"""
