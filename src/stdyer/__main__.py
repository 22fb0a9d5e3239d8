"""`python -m stdyer`, which is how `torchrun` starts the command line."""

from stdyer.cli import main

if __name__ == "__main__":
    main()
