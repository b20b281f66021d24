"""The one engine under every front. Private: see docs/architecture.rst."""
