"""The errors that are the device's own, and so no fault of a model or its config."""

import torch

DEVICE_ERRORS = (torch.AcceleratorError, torch.OutOfMemoryError)
