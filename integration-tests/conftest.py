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
