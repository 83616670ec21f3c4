"""A running server's perplexity on a text. See docs/benchmarks.md."""

import json
import math
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import click


def _post(url: str, **body: Any) -> Any:
    request = Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urlopen(request) as response:
        return json.load(response)


@click.command(context_settings={"show_default": True})
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--url", default="http://127.0.0.1:3000")
@click.option("--window", type=click.IntRange(2), default=512, help="Tokens scored together.")
@click.option("--windows", type=click.IntRange(1), default=8, help="From the text's start.")
def main(text: Path, url: str, window: int, windows: int) -> None:
    """Score consecutive windows of TEXT, each with nothing before it."""
    start = text.read_text(encoding="utf-8")[: 16 * window * windows]
    ids = [token["id"] for token in _post(f"{url}/tokenize", inputs=start)]
    if len(ids) < window * windows:
        raise click.ClickException(f"the text has only {len(ids)} tokens")
    logprobs: list[float] = []
    for first in range(0, window * windows, window):
        prompt = ids[first : first + window]
        answer = _post(f"{url}/v1/completions", prompt=prompt, echo=True, logprobs=0, max_tokens=0)
        logprobs += answer["choices"][0]["logprobs"]["token_logprobs"][1:]
    click.echo(f"{math.exp(-sum(logprobs) / len(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
