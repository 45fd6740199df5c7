"""Served policies. Frames are shrunk here, by the same pipeline, so that few bytes travel."""
