"""A grammar is blamed only for what it did to the process that compiles it."""

import sys

import pytest
import uvloop

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError, UnavailableError
from outrider_router.inputs.structured_output import checker
from outrider_router.inputs.structured_output.grammar import from_regex, serialize_grammar

GRAMMAR = serialize_grammar(from_regex("b"))
REAL_WORKER = f"exec {sys.executable} -P -m outrider_router.inputs.structured_output.worker"
# Takes the vocabulary, says that it is ready, and waits for a grammar.
UNTIL_A_COMPILE = """read -r size; head -c "$size" >/dev/null; echo '""'; read -r size;"""


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Checks a grammar with `command` as the worker, and returns those that reached the shard."""
    monkeypatch.chdir(tmp_path)
    vocabulary = pb.GrammarVocabulary(
        tokenizer_json=tiny_tokenizers.byte_level().to_str(),
        eos_token_ids=[tiny_tokenizers.EOS],
        vocab_size=509,
    )

    async def run(*command):
        prepared = []

        async def prepare(grammar):
            prepared.append(grammar)

        monkeypatch.setattr(checker, "_COMMAND", command)
        grammars = checker.GrammarChecker(vocabulary, prepare)
        try:
            await grammars.check(GRAMMAR)
        finally:
            await grammars.close()
        return prepared

    return lambda *command: uvloop.run(run(*command))


@pytest.mark.parametrize(
    "death",
    [
        "kill -TERM $$",
        "kill -INT $$; exit 130",
        f"{UNTIL_A_COMPILE} kill -KILL $$",
        f"{UNTIL_A_COMPILE} kill -SEGV $$",
    ],
)
def test_a_worker_that_dies_once_is_replaced_and_the_grammar_passes(check, death):
    script = f"if mkdir died; then {death}; fi; {REAL_WORKER}"
    assert check("bash", "-c", script) == [GRAMMAR]


@pytest.mark.parametrize(
    "command",
    [
        ("bash", "-c", "kill -TERM $$"),
        ("bash", "-c", "kill -SEGV $$"),
        ("bash", "-c", "exit 1"),
        ("bash", "-c", f"{UNTIL_A_COMPILE} kill -TERM $$"),
        ("bash", "-c", f"{UNTIL_A_COMPILE} kill -KILL $$"),
        ("./missing",),
    ],
)
def test_workers_that_keep_dying_are_the_servers_fault(check, command):
    with pytest.raises(UnavailableError, match="compiles grammars"):
        check(*command)


def test_a_grammar_that_crashes_two_workers_is_refused(check):
    with pytest.raises(InvalidRequestError, match="too complex"):
        check("bash", "-c", f"{UNTIL_A_COMPILE} kill -SEGV $$")


def test_a_slow_start_is_not_the_grammars_time(check, monkeypatch):
    monkeypatch.setattr(checker, "MAX_COMPILE_SECONDS", 1)
    assert check("bash", "-c", f"sleep 1.2; {REAL_WORKER}") == [GRAMMAR]


def test_a_worker_that_never_starts_is_the_servers_fault(check, monkeypatch):
    monkeypatch.setattr(checker, "_MAX_START_SECONDS", 0.05)
    with pytest.raises(UnavailableError):
        check("sleep", "60")
