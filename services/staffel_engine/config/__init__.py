"""A model's architecture, read from config.json, and what follows from it. Free of torch.

`families` reads it into a `ModelConfig`, `layout` shards that over ranks, `footprint` and
`kv_groups` size a shard, and `deployment` compares layouts for `staffel plan`.
"""
