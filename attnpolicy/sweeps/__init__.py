"""The sweep files that ship, and the page that a sweep ends with."""
