"""Seeded streams that run while a test breaks the server under them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from servers import wait_until

STREAMS = 16


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Streams:
    """Each of 16 clients asks for the same sampled text again and again, until the block ends."""

    def __init__(self, client, new_tokens):
        self._client = client
        self._new_tokens = new_tokens
        self._ending = threading.Event()
        self._events = [0] * STREAMS
        self._pool = ThreadPoolExecutor(STREAMS)

    def __enter__(self):
        self._undisturbed = list(self._pool.map(self._read, range(STREAMS)))
        assert len(set(self._undisturbed)) == STREAMS
        self._clients = [self._pool.submit(self._repeat, index) for index in range(STREAMS)]
        return self

    def __exit__(self, *_):
        self._ending.set()
        self.completed = sum(client.result() for client in self._clients)

    def wait_until_all_advance(self):
        before = list(self._events)

        def all_have():
            for client in self._clients:
                assert not client.done(), client.result()
            return all(now > then + 8 for now, then in zip(self._events, before, strict=True))

        wait_until(all_have, 300)

    def _repeat(self, index):
        completed = 0
        while not (completed and self._ending.is_set()):
            assert self._read(index) == self._undisturbed[index]
            completed += 1
        return completed

    def _read(self, index):
        """Each event's text, so that a token which is lost or repeated shows."""
        body = {
            "prompt": "Salt and pepper, " * (1 + index % 4 * 5) + "north " * index,
            "max_tokens": self._new_tokens + index,
            "temperature": 0.8,
            "seed": index,
            "repetition_penalty": 1 + index % 2 / 5,
            "presence_penalty": index % 3 / 4,
            "logprobs": 0,
            "ignore_eos": True,
        }
        pieces = []
        for event in self._client.events("/v1/completions", stream=True, **body):
            if event != "[DONE]":
                pieces.append(event["choices"][0]["text"])
                self._events[index] += 1
        assert len(pieces) == body["max_tokens"]
        return tuple(pieces)
