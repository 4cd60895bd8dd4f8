"""`check`: starts the runs of a script, and reasons from what they recorded."""
