"""Chat prompts for benchmarks whose result depends on the text. All are model-written."""

_ORDERS = "\n".join(
    f"Order {1040 + 7 * i}: {count} boxes of {item}, to be sent to the {shop} shop on Monday."
    for i, (count, item, shop) in enumerate(
        [
            (3, "apples", "north"),
            (12, "candles", "harbour"),
            (5, "nails", "village"),
            (8, "pencils", "station"),
            (2, "lemons", "market"),
            (9, "buttons", "river"),
        ]
    )
)
_FUNCTION = '''def total_price(items, tax_rate):
    """Return the price of the items, with tax."""
    total = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("a quantity cannot be negative")
        total += item.price * item.quantity
    if total > 100:
        total -= total * 0.05
    return round(total * (1 + tax_rate), 2)
'''
_NOTICE = (
    "The library opens at nine on weekdays and at ten on Saturdays. Books may be kept for three "
    "weeks, and renewed twice if nobody else has asked for them. Children under eight must come "
    "with an adult. Food and drink are allowed only in the entrance hall. Lost cards are replaced "
    "at the front desk for a small fee, and the reading room closes half an hour before the rest."
)
_TOPICS = (
    "Why is the sky blue?",
    "Tell me a short story about a lighthouse keeper.",
    "What should I see on a weekend in Lisbon?",
    "How do vaccines work?",
    "Give me some advice for my first job interview.",
    "What led to the French Revolution?",
    "Explain inflation to a ten-year-old.",
    "How do I look after a sourdough starter?",
    "What makes a poem good?",
    "How do bees find their way home?",
    "Is it better to rent or to buy a flat?",
    "Describe a walk through a forest in autumn.",
    "How does a bicycle stay upright?",
    "What can I do to sleep better?",
    "Who was Ada Lovelace?",
    "Why do people enjoy sad music?",
)

# Each request's user message, and the prefilled start of its answer.
TEXTS: dict[str, list[tuple[str, str]]] = {
    "edit": [
        (f"Change Monday to Friday in this list:\n\n{_ORDERS}", "Order 1040: 3 boxes"),
        (f"Rename total to amount:\n\n```python\n{_FUNCTION}```", "```python\ndef total_price("),
        (f"Repeat this notice, with museum for library:\n\n{_NOTICE}", "The museum opens"),
    ],
    "code": [
        (f"Write a Python {task}.", "")
        for task in (
            "function that merges two sorted lists",
            "class for a stack with a size limit",
            "script that counts the words in a file",
        )
    ],
    "chat": [(topic, "") for topic in _TOPICS[:6]],
    "chat-16": [(topic, "") for topic in _TOPICS],
}
