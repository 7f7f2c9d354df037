"""Read and change a run that is under way, or about to be: its settings, loaders, optimizers and schedules."""
