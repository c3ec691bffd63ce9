"""Launching ranks, sharing out work, collectives and failing together."""
