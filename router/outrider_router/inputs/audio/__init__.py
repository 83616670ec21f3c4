"""From an uploaded file to the parts of it that a speech model is given."""
