"""Measures KV cache offload: TTFT for a prefix that is new, on the device, or in host memory."""

import statistics

import click
import uvloop

from harness.client import Target, Timing, open_session, stream, with_target

_OUTPUT_TOKENS = 32


async def _measure(target: Target, prefix_tokens: int) -> list[Timing]:
    async with open_session() as session:

        async def send(prompt: list[int], output_tokens: int = _OUTPUT_TOKENS) -> Timing:
            return await stream(session, target.url, target.body(prompt, output_tokens))

        async with session.get(f"{target.url}/info") as response:
            pool_tokens = (await response.json())["max_batch_total_tokens"]
        prompt = target.random_prompt(prefix_tokens + 1)
        computed, on_device = await send(prompt), await send(prompt)
        for _ in range(-(-pool_tokens // prefix_tokens)):
            await send(target.random_prompt(prefix_tokens), 2)
        on_host = await send(prompt)
    if on_host.cached_tokens != on_device.cached_tokens:
        raise click.ClickException("the prefix was not in host memory; raise --host-cache-gib")
    if on_host.text != on_device.text:
        raise click.ClickException("the answer from host memory is not that from the device")
    return [computed, on_device, on_host]


@click.command(context_settings={"show_default": True})
@with_target
@click.option("--prefix-tokens", type=click.IntRange(16), default=16_384)
@click.option("--runs", type=click.IntRange(1), default=3, help="Each figure is their median.")
def main(target: Target, prefix_tokens: int, runs: int) -> None:
    """Send a prompt twice, fill the device's pool with others, and send it again."""
    rounds = [uvloop.run(_measure(target, prefix_tokens)) for _ in range(runs)]
    computed, on_device, on_host = (
        1000 * statistics.median(timing.ttft_seconds for timing in timings)
        for timings in zip(*rounds, strict=True)
    )
    click.echo(f"first token, computed: {computed:,.1f} ms")
    click.echo(f"from the device: {on_device:,.1f} ms")
    click.echo(f"from host memory: {on_host:,.1f} ms ({computed / on_host:.1f}x), the same text")


if __name__ == "__main__":
    main()
