"""`python -m laplace_serve` is the `laplace-serve` command."""

from laplace_serve.cli.main import main

if __name__ == "__main__":
    main()
