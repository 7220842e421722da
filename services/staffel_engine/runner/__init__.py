"""Runs the scheduler's steps on a model.

`model_runner` runs one rank's shard, and its persistent batch. For a worker of
several ranks, `ranks` joins those into one runner, over `rank_group` and in the format of `wire`.
`rank_blocks` joins their KV blocks, from the pieces that `block_pieces` describes.
"""
