"""Lightning's insides, of either namespace. `contract.py` lists the private names that are relied on."""
