import json
from pathlib import Path

import pytest

from tests import hub
from torchsparse_ext.cli import main


@pytest.fixture
def folder(tmp_path, monkeypatch, seed):
    """Work in a new folder that has a model in `in` and a calibration text in `text`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("torchsparse_ext.comparison.timing._MAX_ROUNDS", 1)
    monkeypatch.setattr("torchsparse_ext.recommendation.costs._ROUNDS", 1)
    monkeypatch.setattr("torchsparse_ext.cli.measurements._NEW_TOKENS", 2)
    monkeypatch.setattr("torchsparse_ext.cli.data.inputs._SAMPLES_SHAPE", (8, 8))
    monkeypatch.setattr("torchsparse_ext.recommendation.search._TRIALS", 2)
    model = hub.smollm()
    model.generation_config.max_new_tokens = 7
    hub.publish(model, "in")
    Path("text").write_text(hub.prose(20))


@pytest.fixture
def run(capfd):
    def run(command, status=0):
        """Run a command. Return its output, or its one error line if it is meant to fail."""
        capfd.readouterr()
        found, (out, err) = main(command.split()), capfd.readouterr()
        run.stderr = err
        assert found == status, err
        if status:
            err = "".join(line for line in err.splitlines(True) if not line.startswith("Trial "))
            assert not out and err.count("\n") == 1 and err.startswith("torchsparse-ext: error: ")
            return err
        return json.loads(out) if "--json" in command else out

    return run
