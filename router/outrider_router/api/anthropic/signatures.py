"""The `signature` of a thinking block. It proves nothing, and is never checked.

Thinking that the client is not shown travels in it, so that the model has it in the next turn.
"""

import base64

_PREFIX = "outrider"  # itself valid base64, as clients may expect of a signature


def signature_for(omitted_thinking: str) -> str:
    return _PREFIX + base64.b64encode(omitted_thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Empty if it is another server's. Raises `ValueError` if it is ours, and damaged."""
    if not signature.startswith(_PREFIX):
        return ""
    return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
