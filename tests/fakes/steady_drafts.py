"""The `staffel` command, with draft lengths that do not depend on measured times. All else is real.

On a busy host a worker may rightly find that no draft pays, and a test would then check none.
"""

import sys
from itertools import cycle

from staffel_cli.launcher import layout
from staffel_cli.main import main
from tests.fakes.command import replace

COMMAND = [sys.executable, "-m", "tests.fakes.steady_drafts"]

if __name__ == "__main__":
    replace(layout, "service_command", lambda role: [*COMMAND, role])
    if sys.argv[1] == "decode":
        from staffel_engine.scheduler.cost_model import StepCostModel
        from staffel_engine.scheduler.draft_policy import DraftPolicy

        counts = cycle([2, 3, 1, 0, 2])
        replace(DraftPolicy, "choose", lambda _, __, most, ___: min(most, next(counts)))
        replace(StepCostModel, "break_even_chance", lambda *_: 0.3)
        replace(StepCostModel, "spare_tokens", lambda *_: 32)
    main()
