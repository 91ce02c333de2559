"""For `python -m priorsam.cli`, which is how torchrun starts it."""

from priorsam.cli.main import main

if __name__ == "__main__":
    main()
