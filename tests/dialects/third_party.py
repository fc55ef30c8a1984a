"""Real configs of other projects, which may not be copied into this one."""

import json
import os
import pathlib

import pytest

FOLDER = os.environ.get("JAXOPTIM_THIRD_PARTY_CONFIGS")


def third_party(name):
    """The content of a JSON file in that folder, or None if no folder is set."""
    return json.loads(pathlib.Path(FOLDER, name).read_bytes()) if FOLDER else None


def needs(content):
    """Skips a test if no folder is set. A folder that lacks the test's configs is an error."""
    assert content or not FOLDER, f"{FOLDER} lacks the configs for this test."
    reason = "It reads third-party configs. Set JAXOPTIM_THIRD_PARTY_CONFIGS to their folder."
    return pytest.mark.skipif(not content, reason=reason)
