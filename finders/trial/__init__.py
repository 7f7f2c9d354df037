"""The one trial runner that both finders use."""
