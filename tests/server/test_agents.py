"""Real agents and real weights. Codex and Claude Code are tried if they are on the PATH."""

import json
import os
import re
import shutil
import subprocess

import pytest

import lmcast
from tests.chat.templates import FAMILIES
from tests.reciting import CUE, write_reciter
from tests.serving import serving

pytestmark = pytest.mark.slow


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(
        'model = "local"\nmodel_provider = "lmcast"\ncheck_for_update_on_startup = false\n'
        "analytics.enabled = false\nfeedback.enabled = false\n"
        f'[model_providers.lmcast]\nname = "lmcast"\nbase_url = "{url}/v1"\n'
    )
    return [
        "exec",
        "--skip-git-repo-check",
        "--sandbox",
        "danger-full-access",
        "Read the note.",
    ], {}


def claude(url, home):
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none", "ANTHROPIC_MODEL": "local"}
    quiet = dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY"), "1")
    return ["-p", "Read the note."], variables | quiet


@pytest.mark.parametrize(
    ("agent", "tool", "key"), [(codex, "exec_command", "cmd"), (claude, "Bash", "command")]
)
def test_an_agent_completes_a_turn_and_its_second_prompt_is_cached(agent, tool, key, tmp_path):
    if not (program := shutil.which(agent.__name__)):
        pytest.skip(f"{agent.__name__} is not installed")
    family, call = FAMILIES["xml"], f"<function={tool}>\n<parameter={key}>\ncat note\n</parameter>"
    answers = (
        f"I must look.\n</think>\n\n<tool_call>\n{call}\n</function>\n</tool_call></s>",
        "Now I know.\n</think>\n\nThe note is short.</s>",
    )
    source = write_reciter(
        tmp_path / "source", family.template, answers, (), family.tokens, context=2**17
    )
    (home := tmp_path / "home").mkdir()
    (home / "note").write_text(CUE)
    with serving(source, "--quant", "f32", "--alias", "local", key=None) as server:
        arguments, variables = agent(server.url, home)
        variables |= {"HOME": str(home), "PATH": os.environ["PATH"]}
        result = subprocess.run(
            [program, *arguments],
            cwd=home,
            env=variables,
            input="",
            capture_output=True,
            text=True,
            timeout=500,
        )
    assert result.stdout.strip() == "The note is short.", (result.stderr, server.log)
    (first, _), (_, cached) = re.findall(r"prompt=(\d+) cached=(\d+)", "".join(server.log))
    assert int(cached) >= 0.9 * int(first)


def test_smollm3_thinks_and_then_calls_a_tool():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get a city's weather.", "parameters": city}
    tools = [{"type": "function", "function": function}]
    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    with lmcast.load("HuggingFaceTB/SmolLM3-3B", context=4096) as model:
        out = model.generate(messages, tools=tools, max_tokens=1000)
        calls = [(call.name, json.loads(call.arguments)) for call in out.tool_calls]
        assert "Oslo" in out.reasoning and calls == [("get_weather", {"city": "Oslo"})]
        messages += [out.message, {"role": "tool", "content": '{"celsius": 17, "sky": "foggy"}'}]
        assert "17" in model.generate(messages, tools=tools, max_tokens=1000).text
