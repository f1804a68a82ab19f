"""One delegate's state: its device, its sessions, their executors and the cache."""
