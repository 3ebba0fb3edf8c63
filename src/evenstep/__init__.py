"""The engine. Imports point one way; `docs/architecture.md` has the map."""

__version__ = "0.1.0"
