"""What a run was made from: recording it at each start, comparing it, and using it again later."""
