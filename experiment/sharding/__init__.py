"""Sharding a model among the processes with torch's FSDP2. An unsharded run imports only `settings`."""
