"""What stands behind the `lightning-det` command."""
