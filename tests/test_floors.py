"""The oldest versions that the project allows have what it uses. `make test-oldest` tries them."""

import re
import typing
from pathlib import Path

from rowmill.cpu import settings


def test_the_oldest_typer_takes_literal_options():
    """Typer has taken them since 0.19, and every command fails to start without that."""
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    floor = tuple(map(int, re.search(r"typer>=(\d+)\.(\d+)", project).groups()))
    assert floor >= (0, 19) or typing.get_origin(settings.Wait) is not typing.Literal
