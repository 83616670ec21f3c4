"""From a model id to a model on its device."""
