"""The host for the Lightning Trainer: the callback, and all that follows or steers its loops."""
