import os
import sys

import pytest

from rowmill import cli
from tests.cpu.machines import clean_environment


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
