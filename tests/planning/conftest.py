import json
import shlex

import pytest
from typer.testing import CliRunner

from nvl.cli.main import app
from nvl.common.errors import BadInput


class Planner:
    """`nvlctl plan`, in this process."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, line):
        return CliRunner().invoke(app, ["plan", *shlex.split(line)], catch_exceptions=False)

    def json(self, line):
        done = self.run(f"{line} -o json")
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout, parse_constant=pytest.fail)

    def refusal(self, line):
        try:
            done = self.run(line)
        except BadInput as error:
            return str(error)
        assert (done.exit_code, done.stdout) == (2, "")
        return done.stderr

    def place(self, sketch, flags):
        """The command line that places a job in a sketch, given as data, text or bytes."""
        data = json.dumps(sketch) if isinstance(sketch, dict) else sketch
        path = self.folder / "sketch.json"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return f"place --cluster {path} {flags}"


@pytest.fixture
def planner(tmp_path):
    return Planner(tmp_path)
