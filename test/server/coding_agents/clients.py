"""How each real client is started, as docs/agents.md has it, and the calls that do one task with its tools.

COMPLAINT is from a client's result for the malformed call, and IMAGE from its result for the image.
"""

import json

from coding_agents.director import Step

PACKAGES = ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3", "opencode-ai@1.19.5"]
PNG = "iVBORw0KGgo"
PATCH = "*** Begin Patch\n*** Update File: tide.txt\n@@\n-low\n+high\n*** End Patch\n"


class ClaudeCode:
    """With its default model it takes no context size, and learns of an overflow from the server."""

    COMPLAINT = "InputValidationError"
    IMAGE = PNG

    def __init__(self, modules, home, url, context):
        self.work = home / "work"
        self._program = next(modules.glob("@anthropic-ai/claude-code-*/claude"))
        self.environment = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "none",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
        }

    def command(self, text, resume):
        return [self._program, "--permission-mode", "acceptEdits", *(["--continue"] if resume else []), "-p", text]

    def read(self, name):
        return "Read", {"file_path": f"{self.work}/{name}"}

    def view(self, name):
        return self.read(name)

    def edit(self):
        return "Edit", {"file_path": f"{self.work}/tide.txt", "old_string": "low", "new_string": "high"}

    def parallel(self, *names):
        return [self.read(name) for name in names]

    def malformed(self):
        return Step("malformed call", [self.read("tide.txt")], is_cut=True)

    def late_tool(self):
        search = "ToolSearch", {"query": "select:CronList", "max_results": 1}
        return [Step("search", [search]), Step("late call", [("CronList", {})])]


class Codex:
    """With a model's name that it does not know, it offers plain functions."""

    SETTINGS = 'model = "default"\n'
    COMPLAINT = "failed to parse function arguments"
    IMAGE = PNG

    def __init__(self, modules, home, url, context):
        self._program = next(modules.glob("@openai/codex-*/vendor/*/bin/codex"))
        self.environment = {"BANYAN_API_KEY": "none"}
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(
            f'{self.SETTINGS}model_provider = "banyan"\nmodel_context_window = {context}\n'
            f'[model_providers.banyan]\nname = "Banyan"\nbase_url = "{url}/v1"\n'
            'wire_api = "responses"\nenv_key = "BANYAN_API_KEY"\n'
        )

    def command(self, text, resume):
        flags = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
        return [self._program, "exec", *flags, *(["resume", "--last"] if resume else []), text]

    def read(self, name):
        return "exec_command", {"cmd": f"cat {name}"}

    def view(self, name):
        return "view_image", {"path": name}

    def edit(self):
        return "exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"}

    def parallel(self, *names):
        return [self.read(name) for name in names]

    def malformed(self):
        return Step("malformed call", [self.read("tide.txt")], is_cut=True)

    def late_tool(self):
        return []


class CodexWithPatches(Codex):
    """For this name it offers apply_patch as a custom tool, and defers tools behind tool_search."""

    SETTINGS = 'model = "gpt-5.5"\n'
    COMPLAINT = "verification failed"

    def edit(self):
        return "apply_patch", {"input": PATCH}

    def malformed(self):
        """The grammar bars a call that breaks off, so the fault has to lie in what the call says."""
        return Step("malformed call", [("apply_patch", {"input": PATCH.replace("tide.txt", "absent.txt")})])

    def late_tool(self):
        return [
            Step("search", [("tool_search", {"limit": 1, "query": "get_goal"})]),
            Step("late call", [("goals__get_goal", {})]),
        ]


class CodexByDefault(Codex):
    """Its default model gets one custom tool, which runs a script that calls the others."""

    SETTINGS = ""
    COMPLAINT = "SyntaxError"

    def read(self, name):
        return _script(f'text((await tools.exec_command({{cmd: "cat {name}"}})).output);')

    def view(self, name):
        return _script(f'image(await tools.view_image({{path: "{name}"}}));')

    def edit(self):
        return _script(f"text(await tools.apply_patch({json.dumps(PATCH)}));")

    def parallel(self, *names):
        reads = f'{json.dumps(names)}.map(name => tools.exec_command({{cmd: "cat " + name}}))'
        return [_script(f"for (const run of await Promise.all({reads})) text(run.output);")]

    def malformed(self):
        return Step("malformed call", [_script("text(await tools.")])


def _script(source):
    return "exec", {"input": source}


class Opencode:
    COMPLAINT = "JSON parsing failed"
    IMAGE = "Cannot read image"  # it sends images only to a model that is declared to take them

    def __init__(self, modules, home, url, context):
        self._program = min(modules.glob("opencode-*/bin/opencode"))
        self.environment = {"OPENCODE_DISABLE_MODELS_FETCH": "1"}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": "none"},
            "models": {"default": {"limit": {"context": context, "output": 4096}}},
        }
        (home / "work/opencode.json").write_text(
            json.dumps({"model": "banyan/default", "provider": {"banyan": provider}})
        )

    def command(self, text, resume):
        return [self._program, "run", *(["--continue"] if resume else []), text]

    def read(self, name):
        return "read", {"filePath": name}

    def view(self, name):
        return self.read(name)

    def edit(self):
        return "edit", {"filePath": "tide.txt", "oldString": "low", "newString": "high"}

    def parallel(self, *names):
        return [self.read(name) for name in names]

    def malformed(self):
        return Step("malformed call", [self.read("tide.txt")], is_cut=True)

    def late_tool(self):
        return []


CLIENTS = {
    "claude-code": ClaudeCode,
    "codex": CodexByDefault,
    "codex-functions": Codex,
    "codex-patches": CodexWithPatches,
    "opencode": Opencode,
}
