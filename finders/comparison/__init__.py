"""Try any settings on the run itself, and compare them."""
