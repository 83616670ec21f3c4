import json

import pytest
from transformers import AutoTokenizer

from checkpoints import HUB_IDS
from servers import launched


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M-Instruct in float32."""
    env = {"DTYPE": "float32", "HOSTNAME": "llm-6c9f-x2"}
    with launched(HUB_IDS["smollm2"], env=env) as client:
        yield client


@pytest.fixture(scope="session")
def granite(checkpoint, tmp_path_factory):
    """granite-4.0-350m, which calls tools. It is greedy for clients that set no temperature."""
    folder = tmp_path_factory.mktemp("granite")
    for path in checkpoint("granite").iterdir():
        if path.name == "generation_config.json":
            greedy = json.loads(path.read_text()) | {"do_sample": False}
            (folder / path.name).write_text(json.dumps(greedy))
        else:
            (folder / path.name).symlink_to(path)
    with launched(folder, "--dtype", "float32") as client:
        yield client


@pytest.fixture(scope="session")
def vision_server(checkpoint):
    with launched(checkpoint("qwen2.5-vl"), "--dtype", "float32") as client:
        yield client


@pytest.fixture(scope="session")
def client(server):
    import openai  # the GPU tests in this folder do without it

    with openai.OpenAI(base_url=str(server.base_url.join("/v1")), api_key="-") as client:
        yield client


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint("smollm2"))
