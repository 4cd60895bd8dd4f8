"""Data loading whose randomness is derived from keys, so that any position can be reached again."""
