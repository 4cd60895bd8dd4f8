"""Measures how well `lightning-det golden` tells rounding from bugs."""
