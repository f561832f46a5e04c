"""Other DICOM systems: where they are, and how to send to them and fetch from them by DIMSE or DICOMweb."""
