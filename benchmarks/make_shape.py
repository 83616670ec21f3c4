"""Writes a model folder with no weights, for `launcher --load-format dummy`."""

import json
import shutil
from pathlib import Path

import click
from huggingface_hub import hf_hub_download

_SHAPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("shapes/*.json"))}


@click.command(context_settings={"show_default": True})
@click.argument("shape", type=click.Choice(list(_SHAPES)))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--tokenizer",
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    help="A Hub id, or the path of a byte-level BPE's tokenizer.json.",
)
def main(shape: str, folder: Path, tokenizer: str) -> None:
    """Write SHAPE's config to FOLDER, with a real tokenizer padded so that every id has text."""
    source = (
        tokenizer if Path(tokenizer).is_file() else hf_hub_download(tokenizer, "tokenizer.json")
    )
    content = json.loads(Path(source).read_bytes())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in content["added_tokens"]}
    vocab_size = json.loads(_SHAPES[shape].read_bytes())["vocab_size"]
    vocabulary |= {f"\u0120w{index}": index for index in range(len(vocabulary), vocab_size)}

    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(_SHAPES[shape], folder / "config.json")
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')


if __name__ == "__main__":
    main()
