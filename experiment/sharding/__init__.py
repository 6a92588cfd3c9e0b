"""Cutting a model among the processes with torch's FSDP2. Other runs import only `settings`."""
