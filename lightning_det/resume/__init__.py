"""What a checkpoint must hold for a run to go on as the same run."""
