"""Checks a request on a worker. The kernels trust its token ids, and the scheduler its length."""

from array import array

import numpy as np

from staffel.internal.v1 import worker_pb2 as pb
from staffel_engine.contracts.messages import Generate, PrefillOnly
from staffel_engine.kv.block_hash import BLOCK_TOKENS


class UnservableRequest(Exception):
    """This worker cannot serve a request. Routers check first, so one has a stale card."""


def read_tokens(prompt: pb.Prompt) -> "array[int]":
    """Return a new array of the prompt's token ids. Raises UnservableRequest."""
    data = prompt.token_bytes or np.asarray(prompt.token_ids, np.int32).tobytes()
    if len(data) % 4:
        raise UnservableRequest("the prompt's bytes are not a whole number of tokens")
    return array("i", data)


def check_request(
    card: pb.Card, model: str, tokens: "array[int]", goal: Generate | PrefillOnly
) -> None:
    """Raise UnservableRequest unless the request suits the worker with this card."""
    if model != card.model:
        raise UnservableRequest(f"this worker serves {card.model}, not {model}")
    if isinstance(goal, Generate):
        length = len(tokens) + goal.max_tokens
        has_work = bool(tokens) and goal.max_tokens > len(goal.resumed)
        if goal.scoring and (goal.resumed or goal.scoring.first_position < 1):
            raise UnservableRequest("the prompt cannot be scored from there")
        named = [*goal.resumed, *goal.sampling.logit_bias]
        named += goal.stop_token_ids if goal.min_tokens else ()
        token_ids = tokens + array("i", named) if named else tokens
    else:
        length = len(tokens)
        has_work = 0 <= goal.held_block_count < length // BLOCK_TOKENS
        token_ids = tokens + array("i", [goal.next_token])
    if not has_work:
        raise UnservableRequest("the request leaves nothing to compute")
    if length > card.context_tokens:
        raise UnservableRequest(f"this worker takes {card.context_tokens} tokens, not {length}")
    if np.frombuffer(token_ids, np.uint32).max() >= card.vocab_size:  # or negative
        raise UnservableRequest(f"this worker's token ids are from 0 to {card.vocab_size - 1}")
