"""The store client against a real kv-transfer in this process, with copies cut into parts."""

import asyncio
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from math import inf
from types import SimpleNamespace

import grpc
import pytest

from staffel.internal.v1.kv_transfer_pb2_grpc import add_KvTransferServiceServicer_to_server
from staffel.net.credentials import Credentials
from staffel_engine.contracts.store import Fetch, Save
from staffel_kernels.interface.blocks import DirectCopier
from staffel_services.kv_transfer.disk import DiskTier
from staffel_services.kv_transfer.memory import MemoryTier
from staffel_services.kv_transfer.neighbours import Neighbours
from staffel_services.kv_transfer.service import KvTransfer
from staffel_services.worker.store import copy_threads, link
from staffel_services.worker.store.client import StoreClient

COUNT, BLOCK_BYTES = 30, 100
HASHES = tuple(bytes([number]) * 32 for number in range(COUNT))
SAVE = Save(0, {}, 0, HASHES, tuple(range(COUNT)))
FETCH = Fetch(0, {}, 0, HASHES, tuple(range(COUNT, 2 * COUNT)), inf)


@pytest.fixture
async def store(tmp_path, monkeypatch):
    monkeypatch.setattr(copy_threads, "_PART_BYTES", BLOCK_BYTES)
    memory = MemoryTier(tmp_path / "shm", 1 << 20, lambda changes: None)
    disk = DiskTier(tmp_path / "disk", 0, memory, lambda changes: None)
    server = grpc.aio.server()
    service = KvTransfer("here", memory, disk, Neighbours("here", None), 0)
    add_KvTransferServiceServicer_to_server(service, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    pages = {page: os.urandom(BLOCK_BYTES) for page in range(COUNT)}
    blocks = DirectCopier(
        BLOCK_BYTES,
        lambda page, block: block.__setitem__(slice(None), pages[page]),
        lambda page, block: pages.update({page: bytes(block)}),
    )
    finder = SimpleNamespace(connect=lambda: link.StoreLink(address, Credentials("t" * 64)))
    client = StoreClient(finder, SimpleNamespace(blocks=[blocks]))
    yield SimpleNamespace(client=client, memory=memory, pages=pages)
    await server.stop(0)
    await disk.close()


async def test_two_threads_save_the_same_blocks_and_a_fetch_stops_at_a_damaged_one(store):
    def save_twice():
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(store.client.save, [SAVE] * 2))

    assert await asyncio.to_thread(save_twice) == [COUNT] * 2
    assert len((await asyncio.to_thread(store.client.fetch, FETCH)).tiers) == COUNT
    assert [store.pages[page] for page in FETCH.pages] == [store.pages[page] for page in SAVE.pages]
    store.memory.path(HASHES[17]).write_bytes(store.memory.path(HASHES[16]).read_bytes())
    assert len((await asyncio.to_thread(store.client.fetch, FETCH)).tiers) == 17
    assert [each in store.memory.inventory for each in HASHES[16:18]] == [True, False]


async def test_a_save_that_fails_in_one_part_leaves_no_file(store, monkeypatch):
    write_file = link.write_file

    def failing(path, file):
        if HASHES[20].hex() in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_file(path, file)

    monkeypatch.setattr(link, "write_file", failing)
    assert await asyncio.to_thread(store.client.save, SAVE) == 0
    assert "No space" in store.client.fault
    assert not [*store.memory.staging_folder.iterdir(), *store.memory.block_folder.iterdir()]
