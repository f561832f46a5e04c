"""The parts put together: the node as a service, and the demo."""
