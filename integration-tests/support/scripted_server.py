"""Servers of a model that writes the scripts in `format_scripts`.

One checkpoint holds them all, so one shard serves every format. Each format has a router of its
own, with its tokenizer and chat template and no flag.
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass

from tokenizers import Tokenizer

from chat_apis import Reply
from format_scripts import FORMATS, FUNCTIONS, REASONING, Format
from scripted_model import PADDING, save_model, save_tokenizer, train_tokenizer
from servers import Client, Process


@dataclass
class ScriptedServer:
    """A server of one format, and where its scripts start."""

    client: Client
    format: Format
    tokenizer: Tokenizer
    starts: dict[str, int]

    def question_for(self, script, count_prompt_tokens):
        """The user's text that makes a prompt end where `script` starts."""
        missing = self.starts[script] - count_prompt_tokens(f"Go {PADDING}")
        return f"Go {PADDING * (1 + missing)}"

    def ask(self, api, script, stream, history=(), max_tokens=None):
        def send(question, max_tokens=1, stream=False):
            messages = [{"role": "user", "content": question}, *history]
            return api.send(self.client, api.body(messages, FUNCTIONS, max_tokens, stream))

        question = self.question_for(script, lambda question: send(question).prompt_tokens)
        reply = send(question, max_tokens or self.token_count(script) + 8, stream)
        assert reply.prompt_tokens == self.starts[script]
        return reply

    def token_count(self, script):
        return len(self.tokenizer.encode(self.format.scripts()[script]))

    def expected(self, script, content, calls, finish):
        """Only some formats have reasoning, or text before a call."""
        text = self.format.scripts()[script]
        return Reply(REASONING * (REASONING in text), content * (content in text), calls, finish)


@contextmanager
def scripted_shard(root):
    """Yields a function that starts a format's `ScriptedServer`. Only one may run at a time."""
    tokenizers, scripts = {}, {}
    for name, format in FORMATS.items():
        special_tokens = ["<s>", *format.end_tokens, *format.special_tokens.split()]
        corpus = [format.template, json.dumps(FUNCTIONS), *format.scripts().values()]
        tokenizers[name] = train_tokenizer(corpus, special_tokens, format.plain_tokens.split())
        for script, text in format.scripts().items():
            scripts[name, script] = tokenizers[name].encode(text).ids
    starts = save_model(root / "model", scripts)
    socket = f"--socket={root / 'shard'}"

    @contextmanager
    def start(name):
        format, folder = FORMATS[name], root / name
        folder.mkdir(exist_ok=True)
        save_tokenizer(folder, tokenizers[name], format.template, format.end_tokens)
        own_starts = {script: starts[name, script] for script in format.scripts()}
        with (
            Process("outrider_router", folder, socket, "--port", 0) as router,
            Client(router) as client,
        ):
            yield ScriptedServer(client, format, tokenizers[name], own_starts)

    with Process("outrider_shard", root / "model", socket, "--dtype", "float32"):
        yield start
