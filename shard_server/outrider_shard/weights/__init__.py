"""Finding a checkpoint's files and reading tensors from them."""
