"""Speech to text: a recording's parts run as requests to the engine. See `transcriber.py`."""
