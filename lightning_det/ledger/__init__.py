"""The record of every step: taken, stored, read, compared and reported."""
