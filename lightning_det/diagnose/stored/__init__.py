"""`diff` and `show`: reading checkpoints and ledgers that may be moved, damaged or foreign."""
