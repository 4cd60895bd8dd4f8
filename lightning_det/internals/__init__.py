"""The only code that touches private parts of Lightning. `tests/test_lightning_contract.py` checks them."""
