"""Continuous batching, chunked prefill and paged KV memory, on integers only. Free of torch.

scheduler           the interface: add requests, plan a step, apply its results
arrivals            the pace at which new requests are added
planner             what goes into each step
step                one step's chunks, and the changes to the runner's slots
step_masks          the grammar masks that a step waits for before it samples
results             what a step's sampled tokens do to its sequences
fair_share          tenants' shares of a step
queues              the waiting order, and admission
preemption          tenants' shares of pages and batch slots
kv_connector        fetching and saving KV blocks, and the hand-off from prefill
snapshot_connector  the same for snapshots of sliding windows and recurrent state
session_snapshots   which of them a session keeps
branches            where prompts that run together need a snapshot
speculation         n-gram speculative decoding
ngram_index         the search for a draft
cost_model          step times, predicted from measurements
sequence            one request's tokens and pages
bounded_pages       its window or recurrent state, and where those are snapshotted
block_pool          page allocation and the prefix cache
"""
