"""Real models, and the libraries that agents are built with."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from tests.support.families import GRANITE
from tests.support.mesh import Mesh
from tests.support.schemas import check_answer, varied_options

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

END_OF_TURN = 2


@pytest.mark.parametrize(
    ("api", "is_streamed"), [("chat", True), ("responses", False), ("responses", True)]
)
async def test_the_agents_sdk_completes_a_tool_loop(granite, api, is_streamed):
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "It is 17 degrees with light rain."

    async with openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="unused") as client:
        own = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
        agent = agents.Agent(
            name="Forecaster",
            model=own(GRANITE, client),
            model_settings=agents.ModelSettings(temperature=0, max_tokens=120, include_usage=True),
            tools=[get_weather],
        )
        question = "What is the weather in Paris?"
        if is_streamed:
            result = agents.Runner.run_streamed(
                agent, question, auto_previous_response_id=api != "chat"
            )
            await asyncio.wait_for(drained(result.stream_events()), 200)
        else:
            result = await agents.Runner.run(agent, question)
    assert asked == ["Paris"]
    assert "17" in result.final_output
    first, *_, last = (response.usage for response in result.raw_responses)
    assert last.input_tokens_details.cached_tokens > first.input_tokens - 16


async def drained(events):
    return [event async for event in events]


def test_the_openai_sdk_parses_a_real_answer(granite):
    class Capital(pydantic.BaseModel):
        country: str
        city: str

    with openai.OpenAI(base_url=f"{granite.url}/v1", api_key="unused") as client:
        messages = [{"role": "user", "content": "Give the capital of France, as JSON."}]
        options = {"messages": messages, "temperature": 0, "max_tokens": 60}
        answer = client.chat.completions.parse(model=GRANITE, response_format=Capital, **options)
    assert answer.choices[0].message.parsed == Capital(country="France", city="Paris")


def test_every_finished_generation_is_valid(tmp_path):
    def generate(seed):
        # Without the bias, a model this small never stops calling tools.
        options = varied_options(seed) | {"logit_bias": {END_OF_TURN: 6}}
        messages = [{"role": "user", "content": "Make up an example."}]
        body = mesh.post(
            "chat/completions", messages=messages, seed=seed, max_tokens=100, **options
        )
        assert body.ok, body.text
        [choice] = body.json()["choices"]
        if choice["finish_reason"] != "length":
            calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
            pairs = [(call["name"], call["arguments"]) for call in calls]
            check_answer(options, choice["message"]["content"], pairs)
        return choice["finish_reason"]

    flags = "--prefill=0", "--first-token-seconds=600"
    with Mesh.forked(tmp_path, *flags) as mesh, ThreadPoolExecutor(20) as pool:
        endings = Counter(pool.map(generate, range(60)))
    print(endings)
    assert min(endings["stop"], endings["tool_calls"]) > 10
