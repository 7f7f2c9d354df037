"""Manifests and bytes in an fsspec folder. No Lightning, no live objects."""
