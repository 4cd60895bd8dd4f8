"""Attention whose backward pass needs no atomics: one launch owns the queries' gradients, and one the keys'."""
