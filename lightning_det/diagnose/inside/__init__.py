"""The part of `check` that runs inside the processes of the script."""
