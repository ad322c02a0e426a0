"""A served store, sample content, and ways to look at a store's folder and to damage it."""

import contextlib
import hashlib
import json
import struct
from collections import OrderedDict

import numpy
from blake3 import blake3
from support import sql

from asyncluster._wire import sockets
from asyncluster._wire.addresses import Address
from asyncluster._wire.handshake import STORE_ROUTE
from asyncluster._wire.tokens import Credentials
from asyncluster.store.remote import cluster_store
from asyncluster.store.server import StoreServer

MIB = 1 << 20
CREDENTIALS = Credentials("the-token")


@contextlib.asynccontextmanager
async def serving(folder, port=0):
    """Yield a listening server. Its ``accepted`` lists the sockets that it has taken."""
    async with StoreServer(folder) as server:

        async def greet(sock, route):
            await sockets.authenticate(sock, CREDENTIALS, STORE_ROUTE)
            server.accepted.append(sock)
            server.adopt(sock)

        listener = sockets.Listener(await sockets.bind(Address("127.0.0.1", port)), greet)
        server.address, server.accepted = listener.address, []
        try:
            yield server
        finally:
            await listener.close()


def connect_to(address):
    return cluster_store(address, CREDENTIALS, None)


def weights(seed, size=MIB):
    """Return ``size`` bytes of float32 that look like a trained layer."""
    return numpy.random.default_rng(seed).standard_normal(size // 4, numpy.float32) * numpy.float32(0.02)


def nudged(array, seed, share=1.0):
    """Return the weights after a little training, which has moved that share of them."""
    random = numpy.random.default_rng(seed)
    steps = random.standard_normal(array.shape) * 1e-7 * (random.random(array.shape) < share)
    return (array + steps).astype(array.dtype)


def noise(seed, size):
    return numpy.random.default_rng(seed).bytes(size)


def file_of(folder, content, name=None):
    path = folder / (name or hashlib.sha1(content).hexdigest()[:8])
    path.write_bytes(content)
    return path


def safetensors_bytes(arrays):
    header, offset = {}, 0
    for key, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        name = array.dtype.kind.upper() + str(8 * array.itemsize)
        header[key] = {"dtype": name, "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    return b"".join([struct.pack("<Q", len(text)), text, *(array.tobytes() for array in arrays.values())])


def sha1_by_the_book(manifest, *buffers):
    """Follows docs/store-format.md, and uses none of the store's code."""
    text = b"asyncluster value 1\0" + struct.pack("<Q", len(manifest))
    for buffer in (manifest, *buffers):
        for start in range(0, len(buffer), MIB):
            block = buffer[start : start + MIB]
            text += blake3(block).digest() + struct.pack("<I", len(block))
    return hashlib.sha1(text).hexdigest()


def assert_same(got, expected):
    """Equal in type, order and every bit."""
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
        if isinstance(expected, OrderedDict):
            assert_same(vars(got), vars(expected))
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, numpy.ndarray | numpy.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()
    elif isinstance(expected, float | complex):
        assert numpy.array(got).tobytes() == numpy.array(expected).tobytes()
    elif type(expected).__module__.startswith("torch"):
        assert (got.dtype, got.shape, got.requires_grad) == (
            expected.dtype,
            expected.shape,
            expected.requires_grad,
        )
        assert _bits(got) == _bits(expected)
    else:
        assert got == expected


def _bits(tensor):
    import torch

    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach().to_dense())
    return flat.view(torch.uint8).numpy().tobytes()


def pack_files(folder):
    return sorted((folder / "store.packs").glob("*.pack"))


def pack_bytes(folder):
    return sum(path.stat().st_size for path in pack_files(folder))


def drafts(folder):
    return list((folder / "store.packs").glob("drafts/*"))


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def flip_a_bit(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def assert_books_balance(folder):
    """The index's counts agree with its rows, and the folder holds no pack that the index lacks."""
    uses = {}
    for (table,) in sql(folder, "SELECT blocks FROM objects"):
        for digest in {table[at : at + 32] for at in range(0, len(table), 36)}:
            uses[digest] = uses.get(digest, 0) + 1
    bases = dict(sql(folder, "SELECT digest, base FROM blocks"))
    needed = set(filter(None, bases.values()))
    assert dict(sql(folder, "SELECT digest, uses FROM blocks")) == dict.fromkeys(needed, 0) | uses
    assert not any(bases[base] for base in needed)
    assert set(sql(folder, "SELECT id FROM objects")) == set(sql(folder, "SELECT object FROM refs"))
    live = dict(sql(folder, "SELECT pack, sum(stored) FROM blocks WHERE pack IS NOT NULL GROUP BY pack"))
    assert dict(sql(folder, "SELECT name, live FROM packs")) == live
    on_disk = {path.name: path.stat().st_size for path in pack_files(folder)}
    assert dict(sql(folder, "SELECT name, size FROM packs")) == on_disk
    assert not drafts(folder)


async def everything_in(store):
    """Return what a user can see of a store."""
    objects = await store.list()
    histories = {name: await store.history(name) for each in objects for name in each.names}
    return (
        {each.sha1: (each.kind, each.size, each.ref_count, each.names) for each in objects},
        {name: [(each.sha1, each.created) for each in versions] for name, versions in histories.items()},
        await store.verify(),
    )
