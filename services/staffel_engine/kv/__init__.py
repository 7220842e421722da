"""Block hashes, snapshots, tiers and eviction: all that other services import of the engine."""
