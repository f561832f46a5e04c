"""How the objects that we write name their equipment, by which we know them when they come back."""

MANUFACTURER = "monai-conformal"
MODEL_NAME = "monai-conformal"
