"""The one atomic write, leases, and staging of remote files."""
