"""Models, data and helpers that the tests share."""
