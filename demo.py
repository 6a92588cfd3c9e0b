"""The same as `labrig predict`."""

from labrig.cli import main

if __name__ == "__main__":
    main("predict")
