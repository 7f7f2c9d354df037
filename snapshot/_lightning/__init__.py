"""The only code that uses private names of Lightning. `contract.py` lists them."""
