"""`lightning-det run`, which gives `autoresume` to a script that does not know the package."""
