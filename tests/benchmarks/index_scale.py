"""cache-index at scale. This is a benchmark: `python -m tests.benchmarks.index_scale`.

The real service follows 16 holders that this process plays. All of them have the prompt.
"""

import asyncio
import json
import os
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import grpc
import psutil

from staffel.internal.v1 import cache_index_pb2 as pb
from staffel.internal.v1 import cache_index_pb2_grpc as rpc
from staffel.internal.v1.process_pb2 import DescribeRequest
from staffel.internal.v1.process_pb2_grpc import ProcessServiceStub
from staffel.net.mesh_secret import with_token, write_secret
from staffel_engine.kv.tiers import Tier
from staffel_services.block_feed import BlockFeed
from tests.support.mesh import COMMAND, free_address

HOLDERS, BLOCKS, PROMPT_BLOCKS = 16, 2_000_000, 262_144 // 16


async def serve_holder(stack, number, names):
    feed, server = BlockFeed(str(number), f"node {number}", [Tier.MEMORY]), grpc.aio.server()
    feed.update(Tier.MEMORY, dict.fromkeys(names, True))
    rpc.add_BlockHolderServiceServicer_to_server(feed, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    stack.push_async_callback(server.stop, None)
    return {"role": "kv-transfer", "address": f"127.0.0.1:{port}"}


async def main(folder, stack):
    prompt, holders = [os.urandom(8) for _ in range(PROMPT_BLOCKS)], []
    for number in range(HOLDERS):
        own = [os.urandom(8) for _ in range(BLOCKS // HOLDERS)]
        holders.append(await serve_holder(stack, number, prompt + own))
    (folder / "endpoints.json").write_text(json.dumps(holders))
    address, token = free_address(), write_secret(folder / "secret")
    flags = (f"--listen={address}", f"--endpoints={folder}/endpoints.json")
    process = psutil.Popen([*COMMAND, "cache-index", *flags])
    stack.push_async_callback(asyncio.sleep, 0.5)  # for the holders to see it go
    stack.callback(process.kill)
    channel = with_token(await stack.enter_async_context(grpc.aio.insecure_channel(address)), token)
    describe, expected = ProcessServiceStub(channel).Describe, BLOCKS + HOLDERS * PROMPT_BLOCKS
    for _ in range(600):
        if (await describe(DescribeRequest(), wait_for_ready=True)).counts["blocks"] == expected:
            break
        await asyncio.sleep(0.1)
    else:
        raise TimeoutError("the index never held every block")
    index, keys, times = rpc.CacheIndexServiceStub(channel), b"".join(prompt), []
    for _ in range(200):
        await asyncio.sleep(0.02)
        started = time.perf_counter()
        held = (await index.Claim(pb.ClaimRequest(keys=keys)).read()).result
        times.append(1000 * (time.perf_counter() - started))
        assert [(r.block_count, len(r.locations)) for r in held.runs] == [(PROMPT_BLOCKS, HOLDERS)]
    print(
        f"A lookup of {PROMPT_BLOCKS} blocks: median {statistics.median(times):.1f} ms, "
        f"most {max(times):.1f} ms. {BLOCKS} blocks take {process.memory_info().rss / 1e9:.2f} GB."
    )


async def run():
    async with AsyncExitStack() as stack:
        await main(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)


if __name__ == "__main__":
    asyncio.run(run())
