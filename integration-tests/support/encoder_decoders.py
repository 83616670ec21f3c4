"""Requests to an encoder-decoder for a `Driver` or a server, and such a shard with no model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from driving import Output
from fake_shard import FAKE_VOCAB_SIZE, FakeShard
from outrider_router.inputs.encoder_inputs import encoder_input_for
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.shard_client.limits import EncoderLimits


def text_input(token_ids, start_ids=(0,)):
    return encoder_input_for(pack(token_ids), None, EncoderLimits(0, start_ids))


def clip_input(samples, tokens=1500):
    """`samples` are integers of 16 bits."""
    content = np.asarray(samples, "<i2").tobytes()
    return encoder_input_for(pack([]), content, EncoderLimits(0, (), len(samples), tokens))


def add_text(driver, token_ids, new_tokens, sampling=None, **options):
    """For a real model. Its sink has the text as its prompt, as a `Reference` expects."""
    start = tuple(driver.model.traits.encoder.decoder_start_ids)
    encoder_input = text_input(token_ids, start)
    request = driver.add(start, new_tokens, sampling, encoder_input=encoder_input, **options)
    request.sink.prompt = list(token_ids)
    return request


def complete_all(client, prompts, new_tokens):
    def complete(prompt):
        body = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        found = client.ok("/v1/completions", prompt=prompt, return_token_ids=True, **body)
        (choice,) = found["choices"]
        assert found["usage"]["prompt_tokens"] == len(prompt)
        assert len(choice["token_ids"]) == new_tokens
        return Output(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(complete, prompts))


def expected_translation(text, prompt, count, seed=0):
    """The tokens and logprobs of a `FakeEncoderDecoder` whose slots hold what they should."""
    encoded, tokens, logprobs = _encoded(text), list(prompt), []
    for _ in range(count):
        token_id, logprob = _sample([(token_id, encoded) for token_id in tokens], seed)
        tokens.append(token_id)
        logprobs.append(logprob)
    return tokens[len(prompt) :], logprobs


def _encoded(text):
    return tuple((at, tuple(text)) for at in range(len(text)))


def _sample(slots, seed):
    value = hash((seed, *slots))
    return value % FAKE_VOCAB_SIZE, -(value % 4093) / 16


class FakeEncoderDecoder(FakeShard):
    """A decoder's slot holds its token, and all that it read of the cross-attention pages."""

    def __init__(self, page_count, page_tokens, cross_page_count):
        super().__init__(page_count, page_tokens)
        self._cross_page_count = cross_page_count
        self._cross = {}

    def _apply(self, step):
        if step.epoch != self._epoch:
            self._cross.clear()
        super()._apply(step)
        for new in step.new_rows:
            row = self.rows[new.row]
            row.encoder_tokens, row.cross_pages = new.encoder_tokens, {}
        added = step.new_pages[1]
        for row, index, page in zip(added.rows, added.indices, added.pages, strict=True):
            self.rows[row].cross_pages[index] = page
        written = [page for run in step.encoder_runs for page in run.pages]
        assert len(set(written)) == len(written)
        assert all(page < self._cross_page_count for page in written)
        for run in step.encoder_runs:
            encoded = _encoded(np.frombuffer(run.content, "<u4").tolist())
            assert len(run.pages) == -(-len(encoded) // self._page_tokens)
            for at, value in enumerate(encoded):
                self._cross[self._cross_slot(run.pages, at)] = value

    def _cross_slot(self, pages, position):
        return pages[position // self._page_tokens], position % self._page_tokens

    def _write(self, work):
        for row, count in work:
            slots = (self._cross_slot(row.cross_pages, at) for at in range(row.encoder_tokens))
            encoded = tuple(map(self._cross.get, slots))
            for at in range(row.computed, row.computed + count):
                self._layers[0][self._slot(row, at)] = row.tokens[at], encoded

    def sample(self, row):
        return _sample(self._read(0, row, row.computed), row.seed)
