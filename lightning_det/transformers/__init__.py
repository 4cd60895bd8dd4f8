"""The host for Hugging Face's `Trainer` and its subclasses."""
