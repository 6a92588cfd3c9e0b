"""Label formats. Each reader gives Regions, and adds what it cannot read to a list of problems."""
