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
    with _context.Pool(1) as pool:
        yield lambda function, *args: pool.apply(function, args)
