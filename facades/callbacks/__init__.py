"""What the callbacks do. `facades.pytorch_lightning` and `facades.lightning` make a class of each."""
