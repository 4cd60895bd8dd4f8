"""Streams and other iterables. They are iterated as they are, on global generators of their own."""
