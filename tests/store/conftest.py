import pytest
from stores import connect_to, serving

from asyncluster import SHA1Store


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "störe #1?"


@pytest.fixture
async def local(folder):
    async with SHA1Store(folder) as opened:
        yield opened


@pytest.fixture(params=["local", "remote"])
async def store(request, folder):
    """Whatever uses this is run over both back ends."""
    if request.param == "local":
        async with SHA1Store(folder) as opened:
            yield opened
    else:
        async with serving(folder) as server, connect_to(server.address) as opened:
            yield opened
