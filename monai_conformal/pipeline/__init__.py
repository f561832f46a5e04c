"""Open a bundle and run it on cases."""
