"""The engine. Imports point one way; `docs/architecture.md` has the map."""
