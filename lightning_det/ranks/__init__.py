"""A group of ranks, messages between them, and sums in a fixed order."""
