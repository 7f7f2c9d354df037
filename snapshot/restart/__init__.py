"""What a run needs, beside its snapshots, to go on when its script is started again."""
