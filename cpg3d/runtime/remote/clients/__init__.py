"""A client for each URL scheme. Credentials, endpoints and connections come from the fsspec file systems."""
