import os

import pytest


@pytest.fixture(autouse=True)
def quick_syncs(monkeypatch):
    """Waiting for the disk would be most of these tests' time, and only a power cut could tell."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
