"""What a worker makes of a router's prompt with pictures or an adapter."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import numpy as np
import pytest

from staffel.internal.v1 import worker_pb2, worker_pb2_grpc
from staffel.net.credentials import Credentials
from staffel.settings.schema import WorkerSettings
from staffel_engine.contracts.messages import PrefillOnly
from staffel_engine.contracts.step import Capacity
from staffel_engine.kv.block_hash import root_hash
from staffel_services.router.routing import picture_upload
from staffel_services.worker import pictures
from staffel_services.worker.loaded_model import LoadedModel
from staffel_services.worker.validation import UnservableRequest, read_tokens
from staffel_services.worker.worker import Worker
from tests.fakes.runner import FakeRunner
from tests.support.mesh import eventually
from tests.support.pictures import noise, saved, user, vision_files
from tests.support.seeing import prompt_of, seeing_model

FILES, PICTURE = vision_files("smolvlm"), noise(0, 400, 300)


@pytest.fixture(scope="module")
def prompt():
    return prompt_of(seeing_model(FILES), [user("See", saved(PICTURE))])


@pytest.fixture
async def worker():
    capacity = Capacity(64, 1024, 16, 4)
    model = LoadedModel(
        FakeRunner(capacity), capacity, b"base", "", "cpu", 999, frozenset(), 9, FILES
    )
    model = replace(model, has_vision_tower=True, adapters={"z": b"first", "a": b"second"})
    settings = WorkerSettings(model="m", listen="127.0.0.1:1", endpoints="none")
    worker, server = Worker(model, settings, Credentials("token")), grpc.aio.server()
    worker.engine = Mock()
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(worker, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        worker.peer = SimpleNamespace(channel=channel)
        yield worker
    await server.stop(None)


def prefill(worker, prompt, length=None):
    """Submit what a router sends for a prompt of this length, and return the engine's request."""
    *sent, last = prompt.token_ids[:length]
    message = worker_pb2.Prompt()
    replace(prompt, token_ids=prompt.token_ids[: len(sent)]).write(message, worker.card)
    worker.submit(message, read_tokens(message), PrefillOnly(next_token=last), {}, print)
    return worker.engine.submit.call_args.args[0]


async def test_a_picture_is_decoded_late_and_once_for_all_its_tiles(worker, prompt, monkeypatch):
    monkeypatch.setattr(pictures, "decode", decode := Mock(wraps=pictures.decode))
    async with picture_upload.holding_pictures(worker, prompt):
        images = prefill(worker, prompt).images
    assert [(image.start, image.digest) for image in images] == list(prompt.tiles())
    assert (len(images), decode.call_count) == (10, 0)
    processor = worker._model.image_processor
    for image, tile in zip(images, processor.cut(PICTURE), strict=True):
        assert np.array_equal(image.pixels(), processor.normalise(tile))
    assert decode.call_count == 1
    assert images[3].pixels().shape == (3, 64, 64)  # as after a preemption


async def test_prefill_keeps_an_image_that_its_last_block_cuts(worker, prompt):
    end = prompt.pictures[0].tile_starts[-1] + 16
    async with picture_upload.holding_pictures(worker, prompt):
        for length in range(end + 1, len(prompt.token_ids) + 1):
            request, kept = prefill(worker, prompt, length), (length - 1) // 16 * 16
            assert (len(request.prompt), request.goal.tail_tokens) == (kept, length - kept)
            assert request.goal.next_token == prompt.token_ids[kept]
            assert [image.token_count for image in request.images] == [16] * 10
        assert len(prefill(worker, prompt, end + 1).prompt) < end


async def test_a_file_is_sent_once_and_lives_as_long_as_it_is_held(worker, prompt, monkeypatch):
    monkeypatch.setattr(picture_upload, "_missing", ask := Mock(wraps=picture_upload._missing))
    worker._pictures = pictures.PictureFiles(recent_bytes=1)
    holding = picture_upload.holding_pictures
    async with holding(worker, prompt), holding(worker, prompt):
        assert ask.call_count == 3  # only the first asks again, after it has sent the file
    await asyncio.to_thread(eventually, lambda: not worker._pictures._files, 5)
    with pytest.raises(UnservableRequest, match="was not sent"):
        prefill(worker, prompt)


async def test_pictures_that_do_not_fit_the_prompt_are_refused(worker, prompt):
    [picture] = prompt.pictures
    first, *rest = picture.tile_starts
    wrong = [
        (first + 1, *rest),
        (first, first, *rest[1:]),
        (-5, *rest),
        (first, *rest[:-1], 9000),
        rest,
    ]
    async with picture_upload.holding_pictures(worker, prompt):
        for fields in [*({"tile_starts": starts} for starts in wrong), {"height": 0}]:
            with pytest.raises(UnservableRequest):
                prefill(worker, replace(prompt, pictures=(replace(picture, **fields),)))


async def test_an_adapter_has_its_number_and_its_own_blocks(worker, prompt):
    bare = replace(prompt, pictures=())  # its placeholders are then plain tokens
    for number, fingerprint in enumerate([b"", b"first", b"second"]):
        request = prefill(worker, replace(bare, adapter_fingerprint=fingerprint))
        assert (request.adapter, request.images) == (number, ())
        assert request.root == root_hash(b"base" + fingerprint, "", prompt.cache_scope)
    with pytest.raises(UnservableRequest, match="lacks the adapter"):
        prefill(worker, replace(bare, adapter_fingerprint=b"other"))
