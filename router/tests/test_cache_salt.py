"""A salt keeps cached prefixes apart on every route that generates, wherever it is put."""

from itertools import count

import pytest

TEXT = "north south " * 20
ONE = {"max_new_tokens": 1}
NATIVE = {"inputs": TEXT, "parameters": ONE}
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1}
COMPLETION = {"prompt": TEXT, "max_tokens": 1}
_numbers = count()


def salted(body, nest, salt):
    given = {"cache_salt": salt}
    return body | ({nest: body.get(nest, {}) | given} if nest else given)


def assert_kept_apart(router, path, body_with):
    def cached(salt):
        assert router.post(path, json=body_with(salt)).status_code == 200
        return router.shard.last_row.cached_tokens > 0

    router.force(" north")
    cached(None)
    one, other = str(next(_numbers)), str(next(_numbers))
    salts = [f"salt {one}", f"salt {other}", f"salt {one}", None]
    assert list(map(cached, salts)) == [False, False, True, True]


@pytest.mark.parametrize("nest", [None, "parameters", "extra_body"])
def test_each_route_keeps_salts_apart(tool_router, nest):
    routes = [
        *((path, NATIVE) for path in ("/generate", "/generate_stream", "/")),
        *(("/invocations", body) for body in (NATIVE, CHAT, COMPLETION)),
        ("/v1/chat/completions", CHAT),
        ("/v1/completions", COMPLETION),
        *(("/vertex", {"instances": [body]}) for body in (NATIVE, CHAT)),
    ]
    for path, body in routes:
        assert_kept_apart(tool_router, path, lambda salt, body=body: salted(body, nest, salt))
    for body in (NATIVE, CHAT):
        assert_kept_apart(
            tool_router, "/vertex", lambda s, body=body: {"instances": [salted(body, nest, s)]}
        )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", salted(NATIVE, None, "")),
        ("/generate", salted(NATIVE, "parameters", 7)),
        ("/generate", salted(NATIVE, "parameters", "a") | {"cache_salt": "b"}),
        ("/vertex", {"instances": [salted(CHAT, None, "a")], "cache_salt": "b"}),
    ],
)
def test_a_bad_salt_or_two_are_refused(tool_router, path, body):
    response = tool_router.post(path, json=body)
    assert response.status_code == 422
    assert "cache_salt" in response.json()["error"]
