"""Speech to text, as OpenAI's SDK and the Hub's client ask for it."""
