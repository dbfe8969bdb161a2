"""The commands that train a run again to compare it: reproduce, diff, trace, try and bundle."""
