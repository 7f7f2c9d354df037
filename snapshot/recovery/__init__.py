"""Keep a run going after a divergence, or after a batch that does not fit in memory."""
