"""Parts of the services that are easier to corner alone than through a mesh."""

import pytest

from staffel.errors import StartupError
from staffel.runtime.resources import free_memory, usable_cores
from staffel.settings.schema import EngineSettings
from staffel_engine.kv.snapshots import BoundedGroup
from staffel_services.worker.loading.sizing import (
    CPU_DEFAULTS,
    BoundedSizes,
    choose_capacity,
    gpu_defaults,
)

MIB = 1 << 20


class TestSizing:
    def capacity(self, memory_mib, **settings):
        capacity = choose_capacity(
            EngineSettings(**settings), 8192, 616 * MIB, MIB, memory_mib * MIB
        )
        return capacity.page_count, capacity.context_tokens

    def test_a_step_holds_a_bidirectional_image_beside_the_decodes(self):
        def step(**settings):
            sizes = 8192, 616 * MIB, MIB, 9000 * MIB
            capacity = choose_capacity(EngineSettings(**settings), *sizes, image_tokens=256)
            return capacity.step_tokens, capacity.max_sequences

        assert (step(), step(max_num_seqs=8), step(step_tokens=300)) == (
            (512, 256),
            (264, 8),
            (300, 44),
        )
        with pytest.raises(StartupError, match="--step-tokens 256 is below 257"):
            step(step_tokens=256)

    def test_what_is_left_open_shrinks_to_fit(self):
        assert self.capacity(100_000) == (4096, 8192)
        assert self.capacity(1200) == (100, 1600)
        assert self.capacity(1200, max_model_len=3200) == (200, 3200)
        assert self.capacity(1200, kv_cache_tokens=100) == (7, 112)

    @pytest.mark.parametrize(
        ("memory_mib", "settings", "cause"),
        [
            (900, {}, "too little memory"),
            (1200, {"max_model_len": 3201}, "too little memory"),
            (9000, {"max_model_len": 8193}, "beyond the model's 8192"),
            (9000, {"max_model_len": 200, "kv_cache_tokens": 100}, "100 is below"),
            (9000, {"max_num_seqs": 65, "step_tokens": 64}, "65 is above --step-tokens 64"),
        ],
    )
    def test_what_is_set_is_met_or_refused(self, memory_mib, settings, cause):
        with pytest.raises(StartupError, match=cause):
            self.capacity(memory_mib, **settings)

    @pytest.mark.parametrize(
        ("defaults", "memory_mib", "settings", "expected"),
        [
            (gpu_defaults(80 << 30), 30_000, {}, (23_856, 4096, 1024)),
            (gpu_defaults(48 << 30), 30_000, {}, (26_160, 4096, 256)),
            (CPU_DEFAULTS, 1585, {}, (450, 256, 100)),
            (CPU_DEFAULTS, 1585, {"max_num_seqs": 300}, (150, 300, 300)),
            (CPU_DEFAULTS, 1585, {"kv_cache_tokens": 16 * 1081}, (1081, 256, 10)),
        ],
    )
    def test_sequences_take_memory_from_the_pool(self, defaults, memory_mib, settings, expected):
        vocab_size = MIB // 4  # 3 MiB a sequence
        chosen = choose_capacity(
            EngineSettings(**settings), 8192, 0, MIB, memory_mib * MIB, defaults, vocab_size
        )
        assert (chosen.page_count, chosen.step_tokens, chosen.max_sequences) == expected

    @pytest.mark.parametrize(
        ("memory_mib", "block_mib", "settings", "expected"),
        [
            (100_000, 1, {}, (4096, 256, 256 + 4 + 204)),
            (384 + 6000, 1, {}, (1656, 66, 66 + 4 + 82)),
            (384 + 1400, 1, {}, (512, 15, 15 + 4 + 5)),  # the context comes before snapshots
            (384 + 6000, 1, {"max_num_seqs": 2, "kv_cache_tokens": 1600}, (100, 2, 2 + 4 + 5)),
            (384 + 6000, 0, {}, (4096, 150, 150 + 4 + 185)),
        ],
    )
    def test_running_states_and_snapshots_get_their_shares(
        self, memory_mib, block_mib, settings, expected
    ):
        bounded = BoundedSizes(BoundedGroup(1, True, 64), 10 * MIB, 5 * MIB)
        sizes = 8192, 0, block_mib * MIB, memory_mib * MIB
        chosen = choose_capacity(EngineSettings(**settings), *sizes, bounded=bounded)
        assert (chosen.page_count, chosen.max_sequences, chosen.bounded_page_count) == expected

    def test_too_many_states_are_refused(self):
        bounded = BoundedSizes(BoundedGroup(1, True, 64), 10 * MIB, 5 * MIB)
        with pytest.raises(StartupError, match="1540 MiB for their windows or states"):
            choose_capacity(
                EngineSettings(max_num_seqs=100), 8192, 0, MIB, 1800 * MIB, bounded=bounded
            )

    def test_gathering_the_logits_takes_more(self):
        given = EngineSettings(), 8192, 0, MIB, 30_000 * MIB, gpu_defaults(80 << 30), MIB // 4
        assert choose_capacity(*given, gathers_logits=True).page_count == 23_856 - 2 * 1024


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 100\nfile 700\nshmem 50\n")
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (1, 850)
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(tmp_path) > MIB
