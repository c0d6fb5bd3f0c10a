import shutil

import pytest

from support.helpers import SLIDER
from support.run_directories import train_small


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    return train_small(SLIDER, tmp_path_factory.mktemp("small"))


@pytest.fixture
def run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")
