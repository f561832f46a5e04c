"""The DICOM node: listener, spool, ledger, durable jobs and delivery."""
