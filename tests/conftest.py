from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings

from tracediff.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def prose(self):
        """Both streams with line breaks undone."""
        return " ".join(f"{self.out} {self.err}".split())


@pytest.fixture
def random():
    """A seeded generator of the test's own, so that its data do not depend on which tests ran before."""
    return np.random.default_rng(1)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["tracediff", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run
