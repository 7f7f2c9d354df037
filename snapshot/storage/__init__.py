"""Bytes in and out of fsspec stores."""
