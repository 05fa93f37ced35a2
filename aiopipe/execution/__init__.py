"""Executing user functions: backends, worker pools, retries, timeouts and rate limits."""
