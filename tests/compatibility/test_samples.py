"""What users have stored still opens. Add a sample for a new version, and never change one."""

import hashlib
import shutil
from contextlib import closing
from pathlib import Path

import openai
import pytest

from staffel.database.connection import REVISION, Database
from staffel.database.keys import read_keys
from staffel.settings.schema import DatabaseSettings
from staffel_engine.checkpoint.compressed_file import CompressedFile
from staffel_services.kv_transfer.disk_folder import DiskFolder
from staffel_services.router.protocols.opaque_reasoning import unpack_reasoning
from staffel_services.worker.store.block_file import HEADER_BYTES, header_of
from tests.support import queue
from tests.support.mesh import Mesh

SAMPLE = Path(__file__).with_name("0.1.0")
KEY = "stf_" + "0" * 12 + "_" + "0" * 64
PROMPT = list(range(20, 60))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "sample")


def test_each_format_opens(folder):
    weights = CompressedFile(folder / "model/model.compressed.safetensors")
    assert hashlib.sha256(b"".join(weights.source())).hexdigest()[:16] == "740f653f2e38e5bd"
    with closing(DiskFolder(folder / "kv")) as disk:
        blocks = disk.scan()
        assert len(blocks) == 4
        for name, size in blocks:
            file = disk.path(name).read_bytes()
            assert (len(file), file[:HEADER_BYTES]) == (size, header_of(name, file[HEADER_BYTES:]))
    with closing(Database(DatabaseSettings(state_dir=folder))) as database:
        assert [key.matches(KEY) for key in read_keys(database)] == [True]
    assert REVISION == "4", "a new version needs a sample of its own"


def test_reasoning_that_a_client_kept_opens():
    assert unpack_reasoning("staffel1R3LDtsOfZT8KMiA+IDEsIHNvIOKckw==") == "Größe?\n2 > 1, so ✓"


@pytest.mark.full
def test_a_mesh_goes_on_from_them(folder):
    flags = "model", "--prefill=0", f"--retention-seconds={10**10}"
    with Mesh.forked(folder, *flags, cwd=folder, api_key=KEY) as mesh:
        assert sum(line.requests for line in mesh.client.usage()) == 4
        answer = mesh.complete(PROMPT, 4)
        assert (answer.token_ids, answer.cache) == ([134, 228, 156, 299], {"disk_tokens": 32})
        sdk = openai.OpenAI(base_url=f"{mesh.url}/v1", api_key=KEY)
        [batch], [upload] = sdk.batches.list(), sdk.files.list()
        assert '"custom_id": "a"' in sdk.files.content(upload.id).text
        assert '"status_code":200' in sdk.files.content(batch.output_file_id).text
        newest = queue.service_of(mesh).ListJobs(queue.pb.ListJobsRequest()).jobs
        [last] = [sdk.responses.retrieve(job.id) for job in newest if job.id.startswith("resp_")]
        assert sdk.responses.retrieve(last.previous_response_id).metadata == {"made": "0.1.0"}
        options = {"model": "model", "input": "c", "max_output_tokens": 2}
        next_one = sdk.responses.create(previous_response_id=last.id, **options)
        assert next_one.usage.input_tokens > last.usage.input_tokens
