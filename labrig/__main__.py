"""Makes `python -m labrig` the same as the `labrig` command."""

from labrig.cli import main

if __name__ == "__main__":
    main()
