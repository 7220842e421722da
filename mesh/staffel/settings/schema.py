"""Everything an operator can set. Each field is a flag, a `STAFFEL_…` variable and a config key."""

import os
import re
import socket
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    IPvAnyAddress,
    ValidationInfo,
    field_validator,
)

from staffel.errors import StartupError
from staffel.net.ports import join_address, split_address
from staffel.settings.prices import Price

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORT = 8080
# An IPv6 host may lack its brackets, as it does in a pod's $(POD_IP):PORT.
Address = Annotated[
    str, Field(pattern=r"^\S+:\d{1,5}$"), AfterValidator(lambda a: join_address(*split_address(a)))
]


def _expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is nobody's home folder") from None


UserPath = Annotated[Path, AfterValidator(_expanded)]


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "staffel"


def _from_pairs(value: object) -> object:
    """Parse a flag that is given several times, each as NAME=VALUE."""
    if not isinstance(value, list | tuple):
        return value
    if not all(isinstance(pair, str) and "=" in pair.strip("=") for pair in value):
        raise ValueError("each must have the form NAME=VALUE")
    return dict(pair.split("=", 1) for pair in value)


def _from_distinct_pairs(value: object) -> object:
    pairs = _from_pairs(value)
    if isinstance(value, list | tuple) and isinstance(pairs, dict) and len(pairs) < len(value):
        raise ValueError("two have the same name")
    return pairs


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _origins(text: str) -> str:
    """Normalise a list of origins. A browser sends each in lower case and without a path."""
    origins = [origin.strip().lower() for origin in text.split(",") if origin.strip()]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#\s]+", origin):
            raise ValueError(f"{origin} is neither SCHEME://HOST[:PORT] nor *")
    return ",".join(origins)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class StateSettings(Settings):
    state_dir: UserPath = Field(
        default_factory=_default_state_dir,
        description="For the database, logs and KV blocks. Default: ~/.local/state/staffel.",
    )


class EngineSettings(StateSettings):
    revision: str | None = Field(
        None,
        pattern=r"^[^\s=]+$",
        description="The model's branch, tag or commit on the Hub. Default: main. A mesh keeps the "
        "commit that it started with.",
    )
    max_model_len: int | None = Field(
        None, ge=2, description="Longest prompt plus output, in tokens. Default: the model's."
    )
    sampling_defaults: Literal["model", "neutral"] = Field(
        "model",
        description="For sampling options that a request omits: the model's, from its "
        "generation_config.json, or neutral (temperature 1, no truncation).",
    )
    chat_template: UserPath | None = Field(
        None, description="A Jinja file to use instead of the model's own chat template."
    )
    tool_call_parser: str | None = Field(
        None,
        min_length=1,
        description="The tool-call format's name. Default: the one that the chat template writes.",
    )
    kv_cache_tokens: int | None = Field(
        None,
        ge=16,
        description="Size of each worker's paged KV cache. Default: chosen from its memory.",
    )
    backend: Literal["auto", "cuda", "cpu", "cpu-int16", "cpu-bf16", "reference"] = Field(
        "auto",
        description="Kernels: auto, cuda, cpu, cpu-int16, cpu-bf16 or reference (torch).",
    )
    weights: Literal["auto", "packed", "plain"] = Field(
        "auto", description="Keep bf16 weights packed (12 bits, lossless) or plain; auto is faster."
    )
    quantize: Literal["none", "fp8", "int4"] = Field(
        "none", description="Round a 16-bit checkpoint's weights at load to fp8 or int4. Lossy."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="The KV cache's type: auto (bf16), or fp8 for twice the tokens. Lossy."
    )
    deterministic: bool = Field(
        False,
        description="Batch invariance: use only kernels whose results do not depend on the batch.",
    )
    threads: int | None = Field(
        None,
        ge=1,
        le=256,
        description="Threads of each worker on a host. Default: busy workers split the cores.",
    )
    memory_bytes: ByteSize | None = Field(
        None, description="Memory of each CPU worker, as in 4GiB. Default: a share of what is free."
    )
    step_tokens: int | None = Field(
        None,
        ge=1,
        le=16384,
        description="Token budget of a step (chunked prefill). Default: 256, or 4096 on a GPU.",
    )
    max_num_seqs: int | None = Field(
        None,
        ge=1,
        le=16384,
        description="Most sequences that a worker runs at once. Default: 256, or 1024 on a GPU "
        "of 70 GiB or more.",
    )
    draft_tokens: int = Field(
        15,
        ge=0,
        le=127,
        description="Most draft tokens in a step of speculative decoding. 0 turns it off.",
    )
    draft_model: str | None = Field(
        None,
        min_length=1,
        description="Speculative decoding with a model: mtp for the checkpoint's own layers, or an "
        "EAGLE-3 head or a small model: a folder, a Hub name or NAME@REVISION.",
    )
    lora: Annotated[dict[str, str], BeforeValidator(_from_distinct_pairs)] = Field(
        {},
        description="NAME=PATH: serve a PEFT LoRA adapter, by folder, Hub name or HUB@REVISION, as "
        "the model NAME. May be repeated.",
    )
    inter_token_seconds: float = Field(
        0.1, gt=0, description="Target inter-token latency. Prefill chunks are sized to fit it."
    )
    stall_seconds: float = Field(
        60.0, gt=0, description="A worker whose step takes longer than this is unhealthy."
    )
    tp: int | None = Field(
        None, ge=1, description="Tensor parallelism: ranks that split each layer. Default: --ep."
    )
    ep: int = Field(1, ge=1, description="Expert parallelism: groups of them that split experts.")
    pp: int = Field(1, ge=1, description="Pipeline parallelism: stages that split the layers.")
    kv_transport: Literal["tcp", "nixl"] = Field(
        "tcp",
        description="How a hand-off's blocks cross nodes: tcp, or nixl from GPU to GPU, which "
        "needs that package and a trusted network.",
    )
    mixed_layouts: bool = Field(
        False, description="Share KV blocks between layouts, whose last bits differ."
    )

    @property
    def layout(self) -> tuple[int, int, int]:
        """tp, ep and pp."""
        return self.tp or self.ep, self.ep, self.pp

    @property
    def rank_count(self) -> int:
        return self.layout[0] * self.pp


class StoreSettings(StateSettings):
    store_bytes: ByteSize = Field(
        ByteSize(1 << 30),
        description="Shared memory for the prefix cache, such as 4GiB. 0 stores none.",
    )
    disk_bytes: ByteSize = Field(
        ByteSize(8 << 30),
        description="Disk for KV cache offload, which outlasts restarts. 0 stores none.",
    )
    disk_dir: UserPath | None = Field(
        None, description="Where KV blocks go on disk. Default: the folder kv in the state folder."
    )


class DatabaseSettings(StateSettings):
    database_url: str | None = Field(
        None, description="postgresql://… Default: SQLite, in the state folder."
    )


class ApiSettings(DatabaseSettings):
    alias: Annotated[dict[str, str], BeforeValidator(_from_pairs)] = Field(
        {}, description="NAME=MODEL: serve a model under another name too. May be repeated."
    )
    price: Annotated[dict[str, Price], BeforeValidator(_from_pairs)] = Field(
        {},
        description="MODEL=INPUT,CACHED_INPUT,OUTPUT[,QUEUED_FACTOR], in dollars for a million "
        "tokens. The model * stands for all others. May be repeated. Without a price, only "
        "tokens are counted.",
    )
    allow_anonymous: bool = Field(
        False, description="While no API key exists, serve anyone, even beyond loopback."
    )
    require_keys: bool = Field(False, description="Demand an API key even while none exists.")
    allowed_origins: Annotated[str, BeforeValidator(_joined), AfterValidator(_origins)] = Field(
        "", description="SCHEME://HOST[:PORT],… whose web pages may call the API (CORS), or *."
    )
    first_token_seconds: float = Field(
        30.0, gt=0, description="Refuse a request if other prompts would push its TTFT past this."
    )
    streams_per_worker: int | None = Field(
        None,
        ge=1,
        description="Admission limit. Default: what fits in the batch and the inter-token target.",
    )
    failover_seconds: float = Field(
        120.0, ge=0, description="How long a stream whose worker is lost waits for another."
    )
    retention_seconds: int = Field(
        7 * 86400,
        ge=0,
        le=10**10,
        description="How long files, ended jobs and idle conversations are kept.",
    )
    webhook_hosts: Annotated[str, BeforeValidator(_joined)] = Field(
        "", description="HOST[:PORT],… to which webhooks may go."
    )
    webhook_secret_file: UserPath | None = Field(None, description="What webhooks are signed with.")
    image_hosts: Annotated[str, BeforeValidator(_joined)] = Field(
        "", description="HOST[:PORT],… from which the images of requests may be fetched."
    )


class TlsSettings(Settings):
    mesh_tls_dir: UserPath | None = Field(
        None, description="Holds ca.crt, tls.crt and tls.key, for mutual TLS between services."
    )


class PublicTlsSettings(Settings):
    tls_cert: UserPath | None = Field(None, description="A PEM certificate chain: serve over TLS.")
    tls_key: UserPath | None = Field(None, description="Its private key.")

    @property
    def identity(self) -> tuple[Path, Path] | None:
        """Raises StartupError."""
        if self.tls_cert and self.tls_key:
            return self.tls_cert, self.tls_key
        if self.tls_cert or self.tls_key:
            raise StartupError("--tls-cert and --tls-key go together")
        return None


class DrainSettings(Settings):
    drain_seconds: float = Field(
        120.0, ge=0, description="After SIGTERM, how long a service may take to finish its work."
    )


class MeshSettings(
    DrainSettings, TlsSettings, PublicTlsSettings, ApiSettings, StoreSettings, EngineSettings
):
    models: list[str] = Field(
        [DEFAULT_MODEL], min_length=1, description="Folders, or Hub names, each perhaps @REVISION."
    )
    host: IPvAnyAddress = Field(
        IPv4Address("127.0.0.1"), description="The address to listen on; 0.0.0.0 for all."
    )
    port: int = Field(
        DEFAULT_PORT, ge=0, le=65535, description="The port for gRPC and HTTP. 0 picks a free one."
    )
    prefill: int | None = Field(
        None,
        ge=0,
        description="Prefill workers for each model. Default: 1, or 0 if it would share a GPU.",
    )
    decode: int = Field(1, ge=1, description="Decode workers for each model.")
    routers: int | None = Field(None, ge=1, description="Routers. Default: what the workers need.")
    prefill_tp: int | None = Field(None, ge=1, description="Instead of --tp, for prefill workers.")
    prefill_ep: int | None = Field(None, ge=1, description="Instead of --ep, for prefill workers.")
    prefill_pp: int | None = Field(None, ge=1, description="Instead of --pp, for prefill workers.")

    @property
    def has_prefill_layout(self) -> bool:
        return bool(self.prefill_tp or self.prefill_ep or self.prefill_pp)

    def for_prefill(self) -> "MeshSettings":
        given = {"tp": self.prefill_tp, "ep": self.prefill_ep, "pp": self.prefill_pp}
        return self.model_copy(update={name: size for name, size in given.items() if size})


class ServiceSettings(DrainSettings, TlsSettings):
    listen: Address = Field(description="HOST:PORT to serve gRPC on.")
    metrics_listen: Address | None = Field(
        None, description="HOST:PORT to serve /metrics, /ready and /live on, without a key."
    )
    endpoints: UserPath = Field(description="The JSON file that lists the mesh's services.")
    secret_file: UserPath | None = Field(
        None, description="The mesh's secret. Default: the file secret beside --endpoints."
    )


class NodeSettings(ServiceSettings):
    node: str = Field(
        default_factory=socket.gethostname,
        description="Services with the same node share memory. Default: the host's name.",
    )


class RouterSettings(ApiSettings, ServiceSettings):
    http_listen: Address = Field(description="HOST:PORT to serve HTTP on.")
    http_socket: UserPath | None = Field(
        None, description="A Unix socket to serve HTTP on as well, for a proxy on this host."
    )
    expected_models: list[str] = Field(
        [], description="Models to report as unavailable, not unknown, until their workers join."
    )
    admin_key_file: UserPath | None = Field(
        None, description="Holds an admin key that is valid beside those in the database."
    )


class MonitorSettings(ServiceSettings):
    queue_seconds: float = Field(
        3600.0,
        gt=0,
        description="Autoscaling: ask for enough workers to finish the queue in this time.",
    )
    shrink_seconds: float = Field(
        1800.0,
        gt=0,
        description="Autoscaling: how long a pool must be too large before it shrinks.",
    )


class EnvoySettings(TlsSettings, PublicTlsSettings):
    listen: Address = Field(description="HOST:PORT for gRPC and HTTP.")
    metrics_listen: Address = Field(description="HOST:PORT for /metrics, /ready and /live.")
    admin_listen: Address = Field(description="HOST:PORT for Envoy's admin API; keep it private.")
    routers: Address = Field(description="NAME:PORT of the routers' gRPC, to be resolved by DNS.")
    routers_http_port: int = Field(ge=1, le=65535, description="Their port for HTTP.")
    out: UserPath = Field(description="The file to write.")


class KvTransferSettings(StoreSettings, NodeSettings):
    store_dir: UserPath = Field(
        description="A folder in shared memory that the node's workers see."
    )
    bulk_port: int = Field(
        0,
        ge=0,
        le=65535,
        description="For blocks over TCP, on --listen's host. 0 picks a free one.",
    )


class WorkerSettings(EngineSettings, NodeSettings):
    model: str = Field(description="The served name: a hub name or a folder.")
    model_folder: UserPath | None = Field(None, description="Load the model from here instead.")
    commits: Annotated[dict[str, str], BeforeValidator(_from_pairs)] = Field(
        {},
        description="NAME=COMMIT or NAME@REVISION=COMMIT: what a Hub branch or tag stands for. "
        "Default: the commit that the mesh has pinned.",
    )
    weights_dir: UserPath | None = Field(
        None, description="A folder in shared memory, where CPU workers keep one copy of a model."
    )
    core_board: UserPath | None = Field(
        None, description="A file of 4 bytes a rank. Busy ranks that share it split --threads."
    )
    ranks_before: int = Field(
        0, ge=0, description="Ranks of other workers that take this host's GPUs before its own."
    )
    ranks_after: int = Field(
        0, ge=0, description="Ranks of other workers that take this host's GPUs after its own."
    )

    @field_validator("model")
    @classmethod
    def _is_no_adapter(cls, model: str, others: ValidationInfo) -> str:
        if model in others.data.get("lora", ()):
            raise ValueError("--lora gives an adapter this name too")
        return model

    @property
    def source(self) -> str:
        """The model's folder or Hub name, with its revision."""
        return f"{self.model}@{self.revision}" if self.revision else self.model
