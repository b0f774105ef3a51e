from concurrent.futures import ProcessPoolExecutor

import pytest
from documented import made_up_data
from support.commands import _context


@pytest.fixture(scope="session")
def made_up(tmp_path_factory):
    """The text of the documented commands."""
    folder = tmp_path_factory.mktemp("made_up")
    made_up_data.write_text(folder)
    return folder


@pytest.fixture(scope="module")
def elsewhere():
    """Calls a function in one other process, where the plugin may change fairseq."""
    # A multiprocessing pool would wait for ever if the function exited.
    with ProcessPoolExecutor(1, _context) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
