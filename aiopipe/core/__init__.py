"""The engine. It knows of no operator and not of `Dataset`. docs/architecture.md explains it."""
