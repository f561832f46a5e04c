"""A study's decisions become one report, with a writer per format."""
