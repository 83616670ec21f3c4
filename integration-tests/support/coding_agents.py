"""Requests with the fields, tool types and headers that Codex and Claude Code send.

The shapes follow Codex's source, and Claude Code's gateway docs and users' captures. The words are
ours, and neither program is run.
"""

import json
import secrets

from chat_apis import APIS

UNCACHED_TOKENS = 32  # a page, and the generation prompt, which a template may later rewrite
_SESSION = "0199a213-81c0-7800-8aa1-bbab2a035a53"
_PATCH_GRAMMAR = """start: "*** Begin Patch" LF file+ "*** End Patch" LF?
file: "*** Add File: " /(.+)/ LF added+
added: "+" /(.*)/ LF -> line

%import common.LF
"""


def _object(**properties):
    required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "role": role, "content": content}


class Codex:
    """It keeps the conversation itself, and sets no limit on the output."""

    api = APIS["responses"]

    def send(self, server, question, functions, history=(), max_tokens=None):
        search = {"name": "search", "description": "Search the wiki.", "strict": False}
        search |= {"type": "function", "parameters": _object(query={"type": "string"})}
        patch = {"type": "custom", "name": "apply_patch", "description": "Edit files."}
        patch["format"] = {"type": "grammar", "syntax": "lark", "definition": _PATCH_GRAMMAR}
        body = {
            "model": "local",
            "instructions": "You are a coding agent.",
            "input": [
                _message("developer", "The sandbox is read-only.", "Be brief."),
                _message("user", "<environment_context><shell>bash</shell></environment_context>"),
                _message("user", question),
                *history,
            ],
            "tools": [
                *({"type": "function", "strict": False, **function} for function in functions),
                patch,
                {"type": "namespace", "name": "mcp__wiki", "description": "", "tools": [search]},
            ],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"summary": "auto"},
            "text": {"verbosity": "low"},
            "store": False,
            "stream": True,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": _SESSION,
            "client_metadata": {"x-codex-installation-id": _SESSION},
        }
        if max_tokens:
            body["max_output_tokens"] = max_tokens
        headers = {"accept": "text/event-stream", "originator": "codex_cli_rs"}
        return self.api.send(server, body, headers=headers | {"session-id": _SESSION})

    def with_results(self, reply, result):
        """It sends items back without their ids, statuses and annotations."""
        items = []
        for item in self.api.with_results(reply, result):
            items.append({key: item[key] for key in item if key not in ("id", "status")})
            if item["type"] == "message":
                texts = [part["text"] for part in item["content"]]
                items[-1]["content"] = [{"type": "output_text", "text": text} for text in texts]
        return items


class ClaudeCode:
    """Its first system block changes with each request, and it adds system messages as it goes."""

    api = APIS["messages"]

    def send(self, server, question, functions, history=(), max_tokens=None):
        billing = f"cc_version=2.1.120.cf9; cc_entrypoint=cli; cch={secrets.token_hex(3)[:5]};"
        cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
        reminder = "<system-reminder>Today is Monday.</system-reminder>"
        texts = [{"type": "text", "text": reminder}, {"type": "text", "text": question}]
        *earlier, last = [{"role": "user", "content": texts}, *history]
        last = last | {"content": [*last["content"][:-1], last["content"][-1] | cached]}
        url = {"type": "string", "format": "uri", "description": "The page."}
        fetch = {"name": "WebFetch", "description": "Fetch a page.", "parameters": _object(url=url)}
        body = self.api.body([*earlier, last], [*functions, fetch], max_tokens or 64000, True)
        draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        for tool in body["tools"]:
            tool.update(input_schema=draft | tool["input_schema"], eager_input_streaming=True)
        body |= {
            "model": "claude-sonnet-4-6",
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: {billing}"},
                {"type": "text", "text": "You are a coding agent."} | cached,
                {"type": "text", "text": "Be brief."} | cached,
            ],
            "metadata": {"user_id": json.dumps({"device_id": "0" * 64, "session_id": _SESSION})},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        headers = {
            "authorization": "Bearer none",
            "anthropic-version": "2023-06-01",
            "anthropic-beta": "claude-code-20250219,context-management-2025-06-27",
            "x-app": "cli",
            "x-claude-code-session-id": _SESSION,
        }
        return self.api.send(server, body, {"beta": "true"}, headers)

    def with_results(self, reply, result):
        reminder = {
            "role": "system",
            "content": [{"type": "text", "text": "The task list is empty."}],
        }
        return [*self.api.with_results(reply, [{"type": "text", "text": result}]), reminder]


AGENTS = {"codex": Codex(), "claude-code": ClaudeCode()}
