"""The network, one file per part. It imports no library for files."""
