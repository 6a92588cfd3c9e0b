"""The same as `labrig train`."""

from labrig.cli import main

if __name__ == "__main__":
    main("train")
