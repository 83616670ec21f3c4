"""Requests generated from the OpenAPI file never get a 5xx."""

import re
import subprocess
import sys
from pathlib import Path

from servers import launched


def test_a_seeded_schemathesis_run_finds_no_server_error(checkpoint, tmp_path):
    flags = ("--max-total-tokens", 192, "--max-concurrent-requests", 16)
    with launched(checkpoint("tiny-llama"), *flags) as server:
        run = subprocess.run(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run"),
                str(server.base_url.join("/api-doc/openapi.json")),
                *("--checks", "not_a_server_error", "--seed", "1", "--max-examples", "25"),
                *("--phases", "examples,fuzzing", "--request-timeout", "60", "--no-color"),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout[-6000:]
        assert int(re.search(r"(\d+) generated", run.stdout)[1]) > 200
        assert server.ok("/v1/completions", prompt="A")["choices"]
        assert not re.search("Traceback|failed", server.process.log), server.process.log
