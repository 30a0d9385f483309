import sys

try:
    from twinstep.cli.main import main
except ModuleNotFoundError as error:
    sys.exit(f"{error}. Run `make setup`, then `source .venv/bin/activate`.")

if __name__ == "__main__":
    main()
