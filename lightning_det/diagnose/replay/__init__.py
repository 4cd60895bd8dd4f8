"""`lightning-det replay`."""
