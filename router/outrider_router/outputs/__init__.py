"""From token ids to text: the detokenizer, stop strings, and the tool and reasoning parsers."""
