"""Compiles a worker's grammars on threads of their own, so that no other request waits for one."""

import asyncio
from functools import partial
from weakref import WeakValueDictionary

from staffel_engine.contracts.grammar import Matcher
from staffel_services.decode.grammar_compiler import GrammarCompiler
from staffel_services.text.grammar_threads import GrammarThreads
from staffel_services.text.tokenizer import Tokenizer
from staffel_services.worker.loaded_model import LoadedModel

_TENANT_THREADS = 3


class Grammars:
    def __init__(self, model: LoadedModel) -> None:
        self._threads = GrammarThreads()
        self._in_progress: dict[tuple[str, str], asyncio.Future[Matcher]] = {}
        self._tenant_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        # Load the tokenizer before serving starts, since that holds the GIL.
        try:
            tokenizer = Tokenizer(model.tokenizer_files)
        except ValueError:  # routers report it, and send this worker nothing
            self._compiler = GrammarCompiler([], (), frozenset())
        else:
            tokens = list(map(tokenizer.token_bytes, range(model.vocab_size)))
            tag_ids = tokenizer.tag_ids.values()
            self._compiler = GrammarCompiler(tokens, tag_ids, model.eos_token_ids)

    async def matcher(self, grammar: str, tenant: str) -> Matcher:
        """Return a new matcher, or raise GrammarError.

        A grammar is compiled once, even if several sequences, such as a request's choices, ask.
        """
        key = tenant, grammar
        while not (matcher := self._compiler.cached(grammar, tenant)):
            if first := self._in_progress.get(key):
                await asyncio.shield(first)
                await asyncio.sleep(0)  # so that `_finish` can remove it
                continue
            slots = self._tenant_slots.setdefault(tenant, asyncio.Semaphore(_TENANT_THREADS))
            await slots.acquire()
            if key in self._in_progress:
                slots.release()
                continue
            compiled = self._threads.run(partial(self._compiler.compile, grammar, tenant))
            self._in_progress[key] = compiled
            # Compiling cannot be stopped, so it keeps its slot even if its request is cancelled.
            compiled.add_done_callback(partial(self._finish, key, slots))
            return await asyncio.shield(compiled)
        return matcher

    def _finish(
        self, key: tuple[str, str], slots: asyncio.Semaphore, compiled: asyncio.Future[Matcher]
    ) -> None:
        del self._in_progress[key]
        slots.release()
        compiled.exception()  # or asyncio would log an error that nobody waited for
