"""Change a run that is under way: its loaders, schedules, frozen layers and single steps."""
