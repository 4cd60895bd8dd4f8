"""The part of `check` and `replay` that runs inside the processes of the script."""
