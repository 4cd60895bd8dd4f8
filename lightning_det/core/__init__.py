"""One run on one rank: its phase, the order of saving, restoring and recording, and the verdict. It knows no host."""
