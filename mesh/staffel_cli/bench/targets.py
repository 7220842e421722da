"""Servers under test: Staffel over gRPC, or anything that has OpenAI's API."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import grpc

from staffel.client.clients import AsyncClient, key_header, open_channel
from staffel.errors import StartupError
from staffel.net.mesh_secret import with_metadata
from staffel.net.rpc import SESSION_HEADER
from staffel.v1.inference_pb2 import ChatResponse, CompleteResponse
from staffel.v1.jobs_pb2_grpc import JobServiceStub

Prompt = str | list[int]

_UNEXPECTED_JSON = (ValueError, LookupError, TypeError, AttributeError)
_FAILURES = (grpc.RpcError, aiohttp.ClientError, TimeoutError, *_UNEXPECTED_JSON)


@dataclass(frozen=True)
class Chat:
    """A conversation and its tools, in OpenAI's shape."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


@dataclass
class Call:
    """One request as its client saw it. Times are in seconds, on `time.perf_counter`."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of each piece of the answer
    piece_tokens: list[float] = field(default_factory=list)
    session: str = ""
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # not every server says
    error: str | None = None
    refused: float | None = None  # when, if the server said that it was too busy

    @property
    def output_tokens(self) -> int:
        """Over HTTP, a piece has an even share of the total, which may be a fraction."""
        return round(sum(self.piece_tokens))


class Target(ABC):
    def __init__(self, name: str, url: str) -> None:
        self.name = name
        self.url = url
        self.model = ""

    async def connect(self, model: str | None) -> None:
        try:
            served = await self._models()
        except _FAILURES as error:
            raise StartupError(f"{self.name}: no server at {self.url}: {_reason(error)}") from None
        if not model and len(served) != 1:
            raise StartupError(f"{self.name} serves {len(served)} models; choose with --model")
        self.model = model or served[0]

    async def complete(
        self,
        prompt: Prompt,
        max_tokens: int,
        temperature: float | None = 0,
        call: Call | None = None,
        session: str = "",
    ) -> Call:
        """Generate exactly `max_tokens`. A failure is recorded in the call, and not raised."""
        call = call or Call()
        call.session = session
        options: dict[str, Any] = {"max_tokens": max_tokens, "ignore_eos": True}
        if temperature is not None:
            options["temperature"] = temperature
        generated = await self._send(prompt, options, call)
        if not call.error and (generated != max_tokens or not call.arrivals):
            call.error = f"{generated} tokens came of {max_tokens}; is ignore_eos supported?"
        return call

    async def chat(self, chat: Chat, max_tokens: int, session: str) -> Call:
        """Generate a greedy answer, which may end early. A failure is recorded in the call."""
        call = Call(session=session)
        await self._send(chat, {"max_tokens": max_tokens, "temperature": 0}, call)
        if not call.error and not call.arrivals:
            call.error = "the stream ended without an answer"
        return call

    async def _send(self, prompt: Prompt | Chat, options: dict[str, Any], call: Call) -> int:
        try:
            return await self._stream(prompt, options, call)
        except _FAILURES as error:
            call.error = _reason(error)
            if _is_refusal(error):
                call.refused = time.perf_counter()
            return 0

    @abstractmethod
    async def aclose(self) -> None: ...

    @abstractmethod
    async def _models(self) -> list[str]: ...

    @abstractmethod
    async def _stream(self, prompt: Prompt | Chat, options: dict[str, Any], call: Call) -> int:
        """Fill `call` as the answer arrives, and return how many tokens the server counted."""


class GrpcTarget(Target):
    def __init__(self, name: str, url: str, api_key: str | None) -> None:
        super().__init__(name, url)
        self._client = AsyncClient(url.removeprefix("grpc://"), api_key=api_key)
        self.api_key = api_key

    async def aclose(self) -> None:
        await self._client.close()

    def jobs(self) -> JobServiceStub:
        """Return a blocking stub of the job service."""
        return JobServiceStub(
            with_metadata(open_channel(self.url.removeprefix("grpc://")), key_header(self.api_key))
        )

    async def _models(self) -> list[str]:
        return [model.name for model in await self._client.models(timeout=30)]

    async def _stream(self, prompt: Prompt | Chat, options: dict[str, Any], call: Call) -> int:
        options = {"model": self.model, "session": call.session, **options}
        pieces: AsyncGenerator[ChatResponse | CompleteResponse, None]
        if isinstance(prompt, Chat):
            pieces = self._client.chat(prompt.messages, tools=prompt.tools, **options)
        else:
            pieces = self._client.complete(prompt, **options)
        async with aclosing(pieces):
            async for piece in pieces:
                call.arrivals.append(time.perf_counter())
                call.piece_tokens.append(len(piece.token_ids))
        call.prompt_tokens = piece.usage.prompt_tokens
        call.cached_tokens = piece.usage.cached_tokens
        return piece.usage.completion_tokens


class OpenAiTarget(Target):
    def __init__(self, name: str, url: str, api_key: str | None) -> None:
        super().__init__(name, url.rstrip("/").removesuffix("/v1") + "/v1")
        self._session = aiohttp.ClientSession(
            # llama.cpp hangs up after a stream without saying so, which would fail the next one.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=1800),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def _models(self) -> list[str]:
        async with self._session.get(f"{self.url}/models", raise_for_status=True) as response:
            return [model["id"] for model in (await response.json())["data"]]

    async def _stream(self, prompt: Prompt | Chat, options: dict[str, Any], call: Call) -> int:
        if isinstance(prompt, Chat):
            url, body = f"{self.url}/chat/completions", dict(vars(prompt))
        else:
            url, body = f"{self.url}/completions", {"prompt": prompt}
        body |= {"model": self.model, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        usage: dict[str, Any] = {}
        headers = {SESSION_HEADER: call.session} if call.session else None
        async with self._session.post(url, json=body, headers=headers) as response:
            if not response.ok:
                raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
            async for event in _events(response):
                usage = event.get("usage") or usage
                # Some servers close with an event that holds no token.
                if any(_has_tokens(choice, call) for choice in event.get("choices") or ()):
                    call.arrivals.append(time.perf_counter())
                    call.piece_tokens.append(1)
        generated = int(usage.get("completion_tokens") or len(call.arrivals))
        # Events do not say how many tokens they hold.
        call.piece_tokens = [generated / len(call.arrivals) for _ in call.arrivals]
        call.prompt_tokens = usage.get("prompt_tokens") or 0
        call.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return generated


def open_target(description: str, api_key: str | None) -> Target:
    """Parse `URL` or `NAME=URL`. Call this inside the event loop."""
    name, _, url = description.rpartition("=")
    if url.startswith("grpc://"):
        return GrpcTarget(name or url, url, api_key)
    if url.startswith(("http://", "https://")):
        return OpenAiTarget(name or url, url, api_key)
    raise StartupError(f"the target {description} needs a grpc://, http:// or https:// URL")


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            event = json.loads(data)
            if event.get("error"):
                raise ValueError(str(event["error"])[:300])
            yield event


def _has_tokens(choice: dict[str, Any], call: Call) -> bool:
    if "delta" in choice:  # a chat, whose first event may hold only the role
        has_text = any(value for key, value in choice["delta"].items() if key != "role")
        return has_text or bool(choice.get("finish_reason") and not call.arrivals)
    return bool(choice.get("text") or not choice.get("finish_reason") or not call.arrivals)


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, grpc.aio.AioRpcError):
        return error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    return str(error).startswith("HTTP 429")


def _reason(error: Exception) -> str:
    text = error.details() if isinstance(error, grpc.aio.AioRpcError) else str(error)
    return " ".join((text or type(error).__name__).split())
