"""Find the number of workers for the training loader."""
