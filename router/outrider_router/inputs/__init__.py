"""From a request to token ids: chat templates, the tokenizer, validation, grammars and media."""
