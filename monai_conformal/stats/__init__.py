"""The mathematics: tensors in, tensors out, on their own device."""
