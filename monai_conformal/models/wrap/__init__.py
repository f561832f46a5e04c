"""From a training script or a Hugging Face classifier to a bundle."""
