"""Reading run folders, for the report and the comparison. Nothing here imports torch, so both are quick."""
