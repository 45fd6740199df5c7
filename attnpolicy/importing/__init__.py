"""Turning other people's networks into policy files."""
