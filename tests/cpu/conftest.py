import os
import sys

import pytest

from rowmill import cli
from tests.cpu.machines import clean_environment


@pytest.fixture(autouse=True)
def own_core_claims(monkeypatch, tmp_path_factory):
    """Launchers of tests that run side by side must not find each other's cores taken."""
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("claims")))


@pytest.fixture
def main(monkeypatch, capsys):
    """The command line in this process, for what starts no command: status, stdout and stderr."""
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["rowmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capsys.readouterr()

    return call
