"""Object stores: blocking operations, retries, downloads and leases."""
