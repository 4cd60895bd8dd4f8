"""The only code that touches private parts of Lightning. `tests/trainer/internals` checks what it assumes."""
