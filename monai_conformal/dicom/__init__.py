"""DICOM in: attributes from a header, pixels from a file, and which images a model may see."""
