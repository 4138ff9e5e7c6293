"""Takes a coding agent through one task, set up as the guide says. test_agents.py runs this in a network namespace.

Its arguments are the agent's program, a folder that `scripted.prepare` has filled, and the context to tell the agent.
"""

import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from conftest import LIMIT_SECONDS, ROOT
from scripted import call, scripted

SUMMARY = "So far, greet.py has been corrected and run."
DONE = "The greeting is right now."
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Agent(NamedTuple):
    settings_file: str
    settings_language: str
    arguments: list[str]
    read: str
    edit: str
    shell_tool: str
    shell_argument: str

    def run(self, command):
        return call(self.shell_tool, **{self.shell_argument: command})


PATCH = "*** Begin Patch\n*** Update File: greet.py\n@@\n-print('Helo', 6 * 7)\n+print('Hello', 6 * 7)\n*** End Patch"
AGENTS = {
    "codex": Agent(
        settings_file=".codex/config.toml",
        settings_language="toml",
        # Its own sandbox needs more of the kernel than a test may have.
        arguments=["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"],
        read=call("exec_command", cmd="cat greet.py"),
        edit=call("exec_command", cmd=f"apply_patch <<'EOF'\n{PATCH}\nEOF"),
        shell_tool="exec_command",
        shell_argument="cmd",
    ),
    "opencode": Agent(
        settings_file=".config/opencode/opencode.json",
        settings_language="json",
        # Without a title, it asks the model for one while the task runs.
        arguments=["run", "--title", "greeting"],
        read=call("read", filePath="greet.py"),
        edit=call("edit", filePath="greet.py", oldString="Helo", newString="Hello"),
        shell_tool="bash",
        shell_argument="command",
    ),
}


def script(agent):
    """After the task, it runs commands with long outputs until the agent compacts the conversation."""
    steps = [agent.read, agent.edit, agent.run(f"{sys.executable} greet.py")]
    steps += [agent.run(f"seq {start} {start + 150}") for start in range(1000, 9000, 200)]

    def answer(prompt):
        if SUMMARY in prompt:
            return DONE
        return SUMMARY if "<tools>" not in prompt else steps.pop(0)

    return answer


def isolate():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "an agent must not be able to reach a network"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def main(program, folder, context):
    isolate()
    agent, home, project = AGENTS[program.name], folder / "home", folder / "project"
    guide = (ROOT / "docs/guides/coding-agents.md").read_text()
    recipe = re.search(f"```{agent.settings_language}\n(.*?)```", guide, re.DOTALL)[1]
    (home / agent.settings_file).parent.mkdir(parents=True)
    (home / agent.settings_file).write_text(recipe.replace("32768", context))
    project.mkdir()
    (project / "greet.py").write_text("print('Helo', 6 * 7)\n")
    with scripted(folder, script(agent), listen="127.0.0.1:8080") as gateway:
        environment = {"HOME": str(home), "PATH": os.environ["PATH"], "ALOFT_KEY": gateway.key}
        command = [program, *agent.arguments, "Correct the greeting in greet.py."]
        try:
            # opencode's exit status is 1 after any refusal, even one that it has recovered from.
            subprocess.run(command, cwd=project, env=environment, stdin=subprocess.DEVNULL, timeout=LIMIT_SECONDS)
        finally:
            (folder / "prompts.json").write_text(json.dumps(gateway.prompts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
