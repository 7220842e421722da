"""The agent scenario: scripted coding sessions with tools, through chat."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from statistics import mean
from typing import Any

from staffel_cli.bench.outcome import ScenarioOutcome, served
from staffel_cli.bench.prompts import function_text, words
from staffel_cli.bench.targets import Call, Chat, Target

_ANSWER_TOKENS = 64
_TOOLS = {  # each one's description and string arguments
    "read_file": ("Return the text of a file in the repository.", ["path"]),
    "edit_file": ("Replace one exact piece of a file's text.", ["path", "old", "new"]),
    "search": ("List the lines in a folder that match a regular expression.", ["pattern", "path"]),
    "run": ("Run a shell command in the repository, and return its output.", ["command"]),
}


async def agents(target: Target, agent_count: int = 4, turn_count: int = 6) -> ScenarioOutcome:
    """Run the agents at once. Each starts its next turn when its last answer has ended."""
    run_id = f"{random.randrange(10**12):012}"

    async def agent(number: int) -> list[Call]:
        calls: list[Call] = []
        for chat in _turns(run_id, number, turn_count):
            calls.append(await target.chat(chat, _ANSWER_TOKENS, f"{run_id}-{number}"))
        return calls

    started = time.perf_counter()
    sessions = await asyncio.gather(*map(agent, range(agent_count)))
    seconds = time.perf_counter() - started
    calls = served([call for session in sessions for call in session])
    tokens_in = mean(call.prompt_tokens for call in calls)
    tokens_out = mean(call.output_tokens for call in calls)
    figures = {
        "turns_per_minute": 60 * len(calls) / seconds,
        "prompt_tokens_per_turn": tokens_in,
        "output_tokens_per_turn": tokens_out,
    }
    note = f"a turn has {tokens_in:,.0f} tokens in and {tokens_out:.0f} out"
    return ScenarioOutcome(calls, figures, note=note)


def _turns(run_id: str, agent: int, count: int) -> Iterator[Chat]:
    """Yield an agent's conversation at each turn. Only `run_id` differs between runs."""
    source = random.Random(agent)
    tools = [_tool(name, *rest) for name, rest in _TOOLS.items()]
    old, new = words(source, 2)
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": _system_prompt(run_id)},
        {"role": "user", "content": f"Rename `count_{old}` to `count_{new}` in every file."},
    ]
    for turn, name in enumerate(words(source, count)):
        yield Chat(messages, tools)
        call_id = f"call{turn:05}"  # Mistral's templates need nine letters and digits
        function = {"name": "read_file", "arguments": json.dumps({"path": f"src/{name}.py"})}
        call = {"id": call_id, "type": "function", "function": function}
        code = "\n".join(function_text(source) for _ in range(9))
        messages = [
            *messages,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": code},
        ]


def _system_prompt(run_id: str) -> str:
    source = random.Random(0)
    files = [
        "- src/{}.py counts each {} in a {}, and is tested beside the {}.".format(*words(source, 4))
        for _ in range(24)
    ]
    return (
        f"Run {run_id}.\nYou are a coding agent. Read a file before you edit it, and run the "
        "tests afterwards. The repository has these files:\n" + "\n".join(files)
    )


def _tool(name: str, description: str, arguments: list[str]) -> dict[str, Any]:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": arguments}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
