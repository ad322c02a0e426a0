import obstore.store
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


@pytest.fixture(scope="session")
def obstore_threads():
    """They keep their descriptors for good, which must not count as a test's leak."""
    obstore.store.MemoryStore().put("a", b"")


@pytest.fixture
def buckets(tmp_path, monkeypatch, obstore_threads):
    """A folder whose subfolders stand in for S3's buckets. tests/system has the real thing."""

    def in_folder(bucket, prefix, **options):
        return obstore.store.LocalStore(tmp_path / "buckets" / bucket / (prefix or ""), mkdir=True)

    monkeypatch.setattr(obstore.store, "S3Store", in_folder)
    return tmp_path / "buckets"
