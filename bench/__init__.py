"""Times every op beside the copy floor and its peers: `python -m bench`."""
