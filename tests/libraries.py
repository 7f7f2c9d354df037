"""Libraries that only CI's integration step installs."""

import importlib
import os

import pytest


def library(name):
    return importlib.import_module(name) if os.environ.get("REQUIRE_LIBRARIES") else pytest.importorskip(name)
